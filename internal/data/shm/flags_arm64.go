package shm

// LoadFence keeps earlier loads, plain ones too, ahead of later ones.
func LoadFence()

// relax tells the core that it is spinning.
func relax()
