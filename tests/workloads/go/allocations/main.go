// Allocates in each way that the runtime samples, and prints the runtime's own accounting. Its
// commands are the arguments, or else the lines of standard input. An empty line ends each reply.
//
//	spin     uses CPU time without allocating
//	churn    prints the bytes that each of three functions allocated, from MemStats
//	retain   builds a live heap, and collects garbage
//	release  frees that heap
//	grow     builds it without a collection
//	profile  prints the heap profile
//	load     allocates 1 GiB/s for 5 s, and prints the CPU time of the process in seconds
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"time"
)

const mib = 1 << 20

var (
	sink     []byte
	retained [][]byte
)

//go:noinline
func allocateSmall() {
	for i := 0; i < 1024*mib/1000; i++ {
		sink = make([]byte, 1000)
	}
}

// An object of the sampling interval's size has a probability of only 63%.
//
//go:noinline
func allocateMedium() {
	for i := 0; i < 2048; i++ {
		sink = make([]byte, mib/2)
	}
}

//go:noinline
func allocateLarge() {
	for i := 0; i < 32; i++ {
		sink = make([]byte, 16*mib)
	}
}

func measure(name string, allocate func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	allocate()
	runtime.ReadMemStats(&after)
	fmt.Println(name, after.TotalAlloc-before.TotalAlloc)
}

func inlinedLeaf(size int) []byte { return make([]byte, size) }

func inlinedCaller(size int) []byte { return inlinedLeaf(size) }

//go:noinline
func retain(depth, count, size int) {
	if depth > 0 {
		retain(depth-1, count, size)
		return
	}
	for i := 0; i < count; i++ {
		retained = append(retained, inlinedCaller(size))
	}
}

func buildHeap() {
	retain(0, 4096, 4096)
	retain(2, 32, mib/2)
	retain(3, 2, 8*mib)
	retain(200, 2, 8*mib)
}

// Prints the sampled live objects of each stack: their count, their bytes and the frames.
func printHeapProfile() {
	records := make([]runtime.MemProfileRecord, 1000)
	count, _ := runtime.MemProfile(records, false)
	for _, record := range records[:count] {
		var names []string
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			names = append(names, fmt.Sprintf("%s:%d", frame.Function, frame.Line))
		}
		fmt.Println(record.InUseObjects(), record.InUseBytes(), strings.Join(names, " "))
	}
}

func getCPUSeconds() float64 {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}

func runLoad() {
	start, startSeconds := time.Now(), getCPUSeconds()
	for step := 1; step <= 5*128; step++ {
		for i := 0; i < 8*mib/256; i++ {
			sink = make([]byte, 256)
		}
		time.Sleep(time.Until(start.Add(time.Duration(step) * time.Second / 128)))
	}
	fmt.Println(getCPUSeconds() - startSeconds)
}

func runCommand(command string) {
	switch command {
	case "spin":
		for end := getCPUSeconds() + 0.05; getCPUSeconds() < end; {
		}
	case "churn":
		measure("main.allocateLarge", allocateLarge)
		measure("main.allocateMedium", allocateMedium)
		measure("main.allocateSmall", allocateSmall)
	case "retain":
		buildHeap()
		runtime.GC()
		runtime.GC()
	case "release":
		retained = nil
		runtime.GC()
		runtime.GC()
	case "grow":
		buildHeap()
	case "profile":
		printHeapProfile()
	case "load":
		runLoad()
	}
	fmt.Println()
}

func main() {
	for _, command := range os.Args[1:] {
		runCommand(command)
	}
	for input := bufio.NewScanner(os.Stdin); len(os.Args) == 1 && input.Scan(); {
		runCommand(input.Text())
	}
}
