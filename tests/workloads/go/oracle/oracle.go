// Package oracle prints the Go runtime's own symbolization results to standard error. It has few
// imports, because every build mode recompiles them.
package oracle

import (
	"runtime"
	"syscall"
)

func printFrame(kind string, frame runtime.Frame) {
	print(kind, "\t", frame.PC, "\t", frame.Function, "\t", frame.File, "\t", frame.Line, "\n")
}

// PrintStack prints its caller's stack. It returns 1, so that it can be an argument of the call
// that spins, and so share that call's line number.
//
//go:noinline
func PrintStack() int {
	pcs := make([]uintptr, 64)
	frames := runtime.CallersFrames(pcs[:runtime.Callers(2, pcs)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		printFrame("stack", frame)
	}
	return 1
}

// ScanAddresses prints the innermost frame at every 211th address of its caller's module.
//
//go:noinline
func ScanAddresses() {
	callerPC, _, _, _ := runtime.Caller(1)
	for _, step := range []int{-211, 211} {
		for pc := int(callerPC); runtime.FuncForPC(uintptr(pc)) != nil; pc += step {
			frame, _ := runtime.CallersFrames([]uintptr{uintptr(pc) + 1}).Next()
			printFrame("scan", frame)
		}
	}
}

// PrintMaps prints the process's mappings.
func PrintMaps() {
	fd, _ := syscall.Open("/proc/self/maps", syscall.O_RDONLY, 0)
	buffer := make([]byte, 4096)
	for {
		n, _ := syscall.Read(fd, buffer)
		if n <= 0 {
			return
		}
		print(string(buffer[:n]))
	}
}

// IsBelowCPUTime reports whether this process has used less than `milliseconds` of CPU time.
func IsBelowCPUTime(milliseconds int64) bool {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return usage.Utime.Nano()+usage.Stime.Nano() < milliseconds*1e6
}
