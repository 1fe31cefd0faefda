package job

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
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
	home, err := os.UserHomeDir()
	if err != nil {
		return nil, fmt.Errorf("the job's secret belongs in the home folder, but %w: set it", err)
	}
	path := filepath.Join(home, ".ringd", "secret")
	secret, err := readSecretFile(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return secret, err
	}
	createErr := createSecretFile(path)
	for range secretAttempts {
		// NFS can report a link as failed that it made, so the file decides, not createErr.
		if secret, err = readSecretFile(path); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		if createErr != nil && !errors.Is(createErr, fs.ErrExist) {
			return nil, fmt.Errorf("cannot create the secret file: %w", createErr)
		}
		time.Sleep(secretPause)
	}
	return secret, err
}

// createSecretFile links a finished file into place. Of many nodes that race one wins, and none reads a part.
func createSecretFile(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "secret.*")
	if err != nil {
		return err
	}
	_, err = draft.WriteString(hex.EncodeToString(newSecret()) + "\n")
	if err = errors.Join(err, draft.Sync(), draft.Close()); err == nil {
		err = os.Link(draft.Name(), path)
	}
	return errors.Join(err, os.Remove(draft.Name()))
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
	if secret = bytes.TrimSpace(content); len(secret) == 0 || len(content) > maxSecretFile {
		return nil, fmt.Errorf("the secret file %q must hold 1 to %d bytes: replace it", path, maxSecretFile)
	}
	return secret, nil
}
