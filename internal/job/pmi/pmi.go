// Package pmi speaks the part of PMI-1 that hands one value from rank 0 to all ranks.
package pmi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Client is a connection to the launcher. It is not safe for concurrent use.
type Client struct {
	// Rank and Size are as the launcher stated them over PMI_PORT. Size is 0 over PMI_FD.
	Rank, Size int

	socket   socket
	store    string
	maxValue int
	// inherited means that an MPI library would use the same socket.
	inherited bool
	// broken means that a reply is still owed, so no further request would be understood.
	broken bool
}

// Open connects through PMI_FD, or else PMI_PORT and PMI_ID.
func Open(ctx context.Context, lookup func(string) (string, bool)) (*Client, error) {
	fd, _ := lookup("PMI_FD")
	port, _ := lookup("PMI_PORT")
	c := &Client{inherited: fd != ""}
	var err error
	if fd != "" {
		c.socket, err = inherit(fd)
	} else {
		c.socket, err = dial(ctx, port)
	}
	if err != nil {
		return nil, err
	}
	if fd == "" {
		id, _ := lookup("PMI_ID")
		err = c.introduce(ctx, id)
	}
	if err == nil {
		err = c.start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(int(c.socket)))
	}
	return c, nil
}

// introduce says which process is calling. The launcher answers with three lines: size, rank and debug.
func (c *Client) introduce(ctx context.Context, id string) error {
	number, err := strconv.Atoi(id)
	if err != nil {
		return fmt.Errorf("PMI_ID=%.40q is not a number", id)
	}
	if _, err := c.call(ctx, "initack", fmt.Sprint("pmiid=", number), "initack"); err != nil {
		return err
	}
	c.Rank = -1
	for range 3 {
		fields, err := c.receive(ctx, "set")
		if err != nil {
			return fmt.Errorf("PMI initack: %w", err)
		}
		if size, err := strconv.Atoi(fields["size"]); err == nil {
			c.Size = size
		}
		if rank, err := strconv.Atoi(fields["rank"]); err == nil {
			c.Rank = rank
		}
	}
	if c.Rank < 0 || c.Rank >= c.Size {
		return fmt.Errorf("PMI initack: the launcher made this process rank %d of %d", c.Rank, c.Size)
	}
	return nil
}

func (c *Client) start(ctx context.Context) error {
	if _, err := c.call(ctx, "init", "pmi_version=1 pmi_subversion=1", "response_to_init"); err != nil {
		return err
	}
	maxes, err := c.call(ctx, "get_maxes", "", "maxes")
	if err != nil {
		return err
	}
	c.maxValue, err = strconv.Atoi(maxes["vallen_max"])
	if err != nil {
		return fmt.Errorf("PMI get_maxes: vallen_max=%.40q is not a number", maxes["vallen_max"])
	}
	name, err := c.call(ctx, "get_my_kvsname", "", "my_kvsname")
	c.store = name["kvsname"]
	return err
}

// Broadcast returns rank 0's value on every rank. All ranks must call it; the others pass "".
func (c *Client) Broadcast(ctx context.Context, key, value string) (string, error) {
	entry := fmt.Sprintf("kvsname=%s key=%s", c.store, key)
	if value != "" {
		if len(value) >= c.maxValue || strings.ContainsAny(value, " =\n") {
			return "", fmt.Errorf("PMI put: a value must be one word of less than %d bytes", c.maxValue)
		}
		if _, err := c.call(ctx, "put", entry+" value="+value, "put_result"); err != nil {
			return "", err
		}
	}
	if _, err := c.call(ctx, "barrier_in", "", "barrier_out"); err != nil {
		return "", err
	}
	result, err := c.call(ctx, "get", entry, "get_result")
	return result["value"], err
}

// Finalize tells the launcher that this process ends in good order. That would end the connection also
// for an MPI library in this process, so it is left to one that has started: MPICH 5 finalizes as late as at exit.
func (c *Client) Finalize(ctx context.Context) error {
	var err error
	if leftToMPI := c.inherited && hasStartedMPI(); !c.broken && !leftToMPI {
		_, err = c.call(ctx, "finalize", "", "finalize_ack")
	}
	// A child's MPI_Finalize may have come first.
	if errors.Is(err, errClosed) {
		err = nil
	}
	return errors.Join(err, unix.Close(int(c.socket)))
}

var errClosed = errors.New("the launcher closed the connection, as it does once any program of this rank has finalized")

func (c *Client) call(ctx context.Context, command, arguments, reply string) (map[string]string, error) {
	var fields map[string]string
	err := c.socket.writeLine(ctx, strings.TrimSpace("cmd="+command+" "+arguments))
	if err == nil {
		fields, err = c.receive(ctx, reply)
	}
	if err == nil {
		return fields, nil
	}
	c.broken = true
	if err == io.EOF || err == unix.EPIPE || err == unix.ECONNRESET {
		err = errClosed
	}
	return nil, fmt.Errorf("PMI %s: %w", command, err)
}

func (c *Client) receive(ctx context.Context, reply string) (map[string]string, error) {
	line, err := c.socket.readLine(ctx)
	if err != nil {
		return nil, err
	}
	return parseReply(line, reply)
}

// parseReply accepts the fields in any order. No rc means success.
func parseReply(line, reply string) (map[string]string, error) {
	fields := make(map[string]string)
	for field := range strings.FieldsSeq(line) {
		if key, value, ok := strings.Cut(field, "="); ok {
			fields[key] = value
		}
	}
	if code := fields["rc"]; fields["cmd"] != reply || code != "" && code != "0" {
		// The whole line might hold the job's secret.
		return nil, fmt.Errorf("the launcher answered cmd=%.40q rc=%.10q msg=%.80q", fields["cmd"], code, fields["msg"])
	}
	return fields, nil
}
