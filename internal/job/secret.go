package job

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/ringd/ringd/internal/settings"
)

const (
	maxSecretFile = 4096
	// An NFS client may go on believing for a moment that a file which another node made is missing.
	secretAttempts, secretPause = 50, 100 * time.Millisecond
)

// readSecret returns the secret of a job that got none from its launcher.
func readSecret(s settings.Settings) ([]byte, error) {
	if secret := strings.TrimSpace(s.Secret); secret != "" {
		return []byte(secret), nil
	}
	if s.SecretFile != "" {
		return readSecretFile(s.SecretFile)
	}
	secret, err := homeSecret()
	if err != nil {
		return nil, fmt.Errorf("%w; or set RINGD_SECRET or --secret-file, alike on all nodes", err)
	}
	return secret, nil
}

func homeSecret() ([]byte, error) {
	home := homeFolder()
	if home == "" {
		return nil, errors.New("the job's secret belongs in the home folder, but neither HOME nor a passwd entry names one: set HOME")
	}
	path := filepath.Join(home, ".ringd", "secret")
	secret, err := readSecretFile(path)
	if !isUnwritten(err) {
		return secret, err
	}
	createErr := createSecretFile(path)
	for range secretAttempts {
		// NFS can report a link as failed that it made, so the file decides, not createErr.
		secret, err = readSecretFile(path)
		if !isUnwritten(err) {
			break
		}
		if createErr != nil && !errors.Is(createErr, fs.ErrExist) {
			return nil, fmt.Errorf("cannot create the secret file: %w", createErr)
		}
		time.Sleep(secretPause)
	}
	return secret, err
}

// homeFolder asks getent, since a build without cgo sees only the users of /etc/passwd.
func homeFolder() string {
	const homeField = 5
	if home := os.Getenv("HOME"); home != "" {
		return home
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	entry, _ := exec.CommandContext(ctx, "/usr/bin/getent", "passwd", strconv.Itoa(os.Getuid())).Output() // the caller says that there is none
	if fields := strings.Split(string(entry), ":"); len(fields) > homeField {
		return fields[homeField]
	}
	return ""
}

var errEmpty = errors.New("is empty")

func isUnwritten(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, errEmpty) }

// createSecretFile links a finished file into place. Of many nodes that race one wins, and none reads a part.
func createSecretFile(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "secret.*")
	if err != nil {
		return err
	}
	err = writeSecret(draft)
	if err == nil {
		err = os.Link(draft.Name(), path)
	}
	if _, fromLink := errors.AsType[*os.LinkError](err); fromLink && !errors.Is(err, fs.ErrExist) {
		// Where there are no hard links, the winner's file is empty for a moment.
		var file *os.File
		file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err == nil {
			err = writeSecret(file)
		}
	}
	return errors.Join(err, os.Remove(draft.Name()))
}

func writeSecret(file *os.File) error {
	_, err := file.WriteString(hex.EncodeToString(newSecret()) + "\n")
	return errors.Join(err, file.Sync(), file.Close())
}

func readSecretFile(path string) (secret []byte, err error) {
	// Opening a FIFO would otherwise wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot read the secret file: %w", err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	stat, err := file.Stat()
	if err != nil {
		return nil, err
	}
	switch owner := int(stat.Sys().(*syscall.Stat_t).Uid); {
	case !stat.Mode().IsRegular():
		return nil, fmt.Errorf("the secret file %q is no regular file", path)
	case owner != os.Geteuid():
		return nil, fmt.Errorf("the secret file %q belongs to uid %d, not to you: use one of your own", path, owner)
	case stat.Mode().Perm()&0o077 != 0:
		return nil, fmt.Errorf("the secret file %q has mode %04o, which lets others in: replace it, or chmod 600 it", path, stat.Mode().Perm())
	}
	content, err := io.ReadAll(io.LimitReader(file, maxSecretFile+1))
	if err != nil {
		return nil, err
	}
	if len(content) == 0 {
		return nil, fmt.Errorf("the secret file %q %w, and must hold 1 to %d bytes: replace it", path, errEmpty, maxSecretFile)
	}
	secret = bytes.TrimSpace(content)
	if len(secret) == 0 || len(content) > maxSecretFile {
		return nil, fmt.Errorf("the secret file %q must hold 1 to %d bytes: replace it", path, maxSecretFile)
	}
	return secret, nil
}
