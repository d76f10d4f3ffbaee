// Package chain spins under inlined calls, a closure, a method wrapper and a generic function.
package chain

import (
	"syscall"

	"workload/oracle"
)

var sink int

//go:noinline
func spin(step int) {
	for i := 0; i < 3000000; i += step {
		sink += i
	}
}

//go:noinline
func burn(step int) {
	for oracle.IsBelowCPUTime(300) {
		spin(step)
	}
}

//go:noinline
func bottom() {
	burn(oracle.PrintStack())
}

func inner() {
	bottom()
}

func outer() {
	inner()
}

type runner interface{ run() }

// Interface calls reach these two methods through generated wrappers. small.run is inlined into its
// wrapper.
type small struct{ a, b int }
type large struct{ a, b int }

var smallRunner, largeRunner runner = small{}, large{}

func (small) run() {
	apply(func() {
		outer()
	})
}

//go:noinline
func (large) run() {
	smallRunner.run()
}

func Run() {
	if _, isScan := syscall.Getenv("SCAN_ADDRESSES"); isScan {
		oracle.ScanAddresses()
		oracle.PrintMaps()
		return
	}
	largeRunner.run()
}
