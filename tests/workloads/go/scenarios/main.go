// Runs the scenarios listed in $SCENARIOS, each for 300 ms of CPU time.
package main

import (
	"context"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"syscall"
	"time"

	"workload/oracle"
)

var (
	sink        int
	left, right = make([]byte, 1<<16), make([]byte, 1<<16)
)

//go:noinline
func spin() {
	for i := 0; i < 1000000; i++ {
		sink += i
	}
}

//go:noinline
func copies() {
	for i := 0; i < 1000; i++ {
		copy(left, right)
	}
}

// framed consists mostly of its prologue and epilogue.
//
//go:noinline
func framed(i int) int {
	return frameless(i) * i
}

//go:noinline
func frameless(i int) int {
	return i * i * i * i * i
}

//go:noinline
func prologues() {
	for i := 0; i < 1000000; i++ {
		sink = framed(sink + i)
	}
}

//go:noinline
func systemStack() {
	var pcs [16]uintptr
	for i := 0; i < 1000; i++ {
		runtime.Callers(0, pcs[:])
	}
}

//go:noinline
func clock() {
	for i := 0; i < 10000; i++ {
		sink += int(time.Since(time.Now()))
	}
}

//go:noinline
func recurse(depth int) int {
	var padding [256]int
	if depth > 0 {
		padding[depth] = recurse(depth - 1)
	}
	return padding[sink&255]
}

//go:noinline
func grow(done chan int) {
	done <- recurse(100)
}

//go:noinline
func stackGrowth() {
	done := make(chan int)
	go grow(done)
	<-done
}

//go:noinline
func yields() {
	for i := 0; i < 1000; i++ {
		runtime.Gosched()
	}
}

// The runtime handles this signal even in a library, and otherwise ignores it.
//
//go:noinline
func signals() {
	pid, tid := os.Getpid(), syscall.Gettid()
	for i := 0; i < 1000; i++ {
		syscall.Tgkill(pid, tid, syscall.SIGURG)
	}
}

//go:noinline
func load(p *int) int {
	return *p
}

//go:noinline
func faults() {
	defer func() {
		recover()
		spin()
	}()
	sink += load(nil)
}

func runWithLabels(f func(), labels ...string) {
	pprof.Do(context.Background(), pprof.Labels(labels...), func(context.Context) { f() })
}

func createLabels(count int) (labels []string) {
	for i := 0; i < count; i++ {
		labels = append(labels, "key"+strconv.Itoa(i), "value"+strconv.Itoa(i))
	}
	return labels
}

//go:noinline
func routes() {
	runWithLabels(spin, "route", "/pay", "tenant", "")
	runWithLabels(spin, "route", "/cart")
	runWithLabels(callC, "route", "/native")
	runWithLabels(systemStack, "route", "/system")
	copies()
}

var scenarios = map[string]func(){
	"copies":          copies,
	"prologues":       prologues,
	"systemStack":     systemStack,
	"clock":           clock,
	"stackGrowth":     stackGrowth,
	"yields":          yields,
	"signals":         signals,
	"faults":          faults,
	"callC":           callC,
	"nestedCallbacks": nestedCallbacks,
	"foreignThread":   foreignThread,
	"cgoTransitions":  cgoTransitions,
	"routes":          routes,
	"manyLabels":      func() { runWithLabels(spin, createLabels(13)...) },
	"tooManyLabels":   func() { runWithLabels(spin, createLabels(100)...) },
	"longLabel":       func() { runWithLabels(spin, "query", strings.Repeat("é", 1000)) },
}

//go:noinline
func runScenario(scenario func(), endMilliseconds int64) {
	for oracle.IsBelowCPUTime(endMilliseconds) {
		scenario()
	}
}

func main() {
	for i, name := range strings.Fields(os.Getenv("SCENARIOS")) {
		runScenario(scenarios[name], int64(i+1)*300)
	}
}
