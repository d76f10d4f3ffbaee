// Package mixer has a hot function that is too large to inline without a profile.
package mixer

type point struct{ x, y int }

func (p point) square(v int) int {
	return v * v
}

func (p point) norm() int {
	return p.square(p.x) + p.square(p.y)
}

func mix(v int) int {
	for i := 0; i < 20; i++ {
		v += point{v, i}.norm()
		v ^= point{i, v >> 3}.norm()
		v -= point{v >> 5, v}.norm()
		v ^= point{v >> 7, v}.norm()
	}
	return v
}

var sink int

//go:noinline
func Work() {
	for i := 0; i < 100000; i++ {
		sink += mix(i)
	}
}
