package settings

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

func checkReport(path string) error {
	if kind := strings.ToLower(filepath.Ext(path)); kind != ".html" && kind != ".json" {
		return errors.New("want a file whose name ends in .html or .json")
	}
	return nil
}

// PrepareReport makes the report's path absolute, because the daemon and the program may work in other folders, and
// finds out whether it can be written.
func (s *Settings) PrepareReport() error {
	if s.Report == "" {
		return nil
	}
	path, err := filepath.Abs(s.Report)
	if info, _ := os.Stat(path); err == nil && info != nil && info.IsDir() {
		err = errors.New("it is a folder")
	}
	var probe *os.File
	if err == nil {
		probe, err = os.CreateTemp(filepath.Dir(path), ".ringd-report")
	}
	if cause, isOfProbe := errors.AsType[*os.PathError](err); isOfProbe {
		err = cause.Err
	}
	if err != nil {
		return fmt.Errorf("cannot write the report %s: %w", s.Report, err)
	}
	s.Report = path
	return errors.Join(probe.Close(), os.Remove(probe.Name()))
}
