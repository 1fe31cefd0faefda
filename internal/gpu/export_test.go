//go:build cuda

package gpu

func (d *Device) Info() Info { return d.info }

func (d *Device) Place() Place { return d.place }
