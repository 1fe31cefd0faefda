// Command trainer is a job to look at: it all-reduces in a loop, and misbehaves on request.
package main

import (
	"context"
	"flag"
	"fmt"
	"math"
	"os"
	"time"

	"github.com/ringd/ringd/client"
)

var (
	bytes    = flag.Int("bytes", 1024, "the size of each all-reduce")
	steps    = flag.Int("steps", 1<<30, "how many to make")
	pause    = flag.Duration("pause", 0, "what every rank sleeps before each")
	slow     = flag.Int("slow", -1, "the rank that sleeps 30 ms more")
	absent   = flag.Int("absent", -1, "the rank that sleeps for good in place of its fourth")
	aborter  = flag.Int("abort", -1, "the rank that aborts in place of its fourth; then all recover and go on")
	compress = flag.Bool("compress", false, "round to bfloat16, and send numbers that pack")
	mixed    = flag.Bool("mixed", false, "end with overlapping calls, a subgroup's barrier and a send")
)

func main() {
	flag.Parse()
	if err := train(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func train(ctx context.Context) error {
	comm, err := client.Connect(ctx)
	if err != nil {
		return err
	}
	rank, data := comm.Rank(), make([]float32, *bytes/4)
	var how client.Compression
	// Zeros alone would pack to nothing, and leave a slow link idle. With NaNs among them, they do not pack at all.
	value := float32(math.NaN())
	if *compress {
		how.Format, value = client.BF16, float32(math.Inf(1))
	}
	for i := range data {
		if *compress || i%16 == 0 {
			data[i] = value
		}
	}
	for step := range *steps {
		time.Sleep(*pause)
		switch {
		case rank == *slow:
			time.Sleep(30 * time.Millisecond)
		case rank == *absent && step == 3:
			time.Sleep(time.Hour)
		case rank == *aborter && step == 3:
			time.Sleep(100 * time.Millisecond)
			comm.Abort("bad \x1b[31m\"batch\"")
		}
		err = client.AllReduceCompressed(ctx, comm, data, data, client.Sum, how)
		if err != nil && *aborter >= 0 && step == 3 {
			comm, err = comm.Recover(ctx)
		}
		if err != nil {
			return err
		}
		if step == 2 {
			fmt.Println("training")
		}
	}
	if *mixed {
		if err := mix(ctx, comm); err != nil {
			return err
		}
	}
	return comm.Close()
}

func mix(ctx context.Context, comm *client.Comm) error {
	var requests []client.Request
	for range 4 {
		data := make([]float32, 1<<16)
		requests = append(requests, client.StartAllReduce(ctx, comm, data, data, client.Max))
	}
	for _, request := range requests {
		if err := request.Wait(); err != nil {
			return err
		}
	}
	last := comm.Size() - 1
	if comm.Rank() != 1 && comm.Rank() != last {
		return nil
	}
	pair, err := comm.Subgroup(ctx, []int{1, last})
	if err == nil {
		err = pair.Barrier(ctx)
	}
	if err == nil && comm.Rank() == 1 {
		err = client.Send(ctx, comm, []int32{1}, last, 7)
	} else if err == nil {
		_, err = client.Receive(ctx, comm, []int32{0}, 1, 7)
	}
	if err != nil {
		return err
	}
	return pair.Close()
}
