// parked static COUNT: parks goroutines in each way, and COUNT more in idle(). Prints the runtime's
// own view of them as one line of JSON, and waits for the end of its input.
//
// parked mutex MS: queues 16 clients on a mutex for MS milliseconds, and prints the nanoseconds that
// they spent in acquire().
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	clientCount    = 16
	recursionDepth = 300
)

var (
	never   = make(chan int)
	mutex   sync.Mutex
	garbage []byte
)

func receive() { <-never }

func receiveWithLabels() {
	pprof.Do(context.Background(), pprof.Labels("route", "/pay", "tenant", "7"),
		func(context.Context) { receive() })
}

func send() { make(chan int) <- 1 }

func selectEither() {
	select {
	case <-never:
	case <-make(chan int):
	}
}

func sleep() { time.Sleep(time.Hour) }

func waitForCondition() {
	condition := sync.NewCond(new(sync.Mutex))
	condition.L.Lock()
	condition.Wait()
}

func readPipe() {
	reader, writer, _ := os.Pipe()
	reader.Read(make([]byte, 1))
	writer.Close()
}

//go:noinline
func acquire() { mutex.Lock() }

//go:noinline
func recurse(depth int) byte {
	var padding [200]byte
	padding[depth%len(padding)] = 1
	if depth == 0 {
		return byte(<-never)
	}
	return recurse(depth-1) + padding[depth%7]
}

func idle(started *sync.WaitGroup) {
	started.Done()
	<-never
}

// Returns the text of the goroutine dump, once no other goroutine can run.
func waitForDump() string {
	for buffer := make([]byte, 1<<20); ; time.Sleep(time.Millisecond) {
		dump := string(buffer[:runtime.Stack(buffer, true)])
		if !strings.Contains(dump, "[runnable") && !strings.Contains(dump, "[syscall") &&
			strings.Count(dump, "[running") == 1 {
			return dump
		}
	}
}

// Returns "FUNCTION:LINE" for the innermost 32 frames of each goroutine.
func listStacks() (stacks [][]string) {
	records := make([]runtime.StackRecord, 100)
	count, _ := runtime.GoroutineProfile(records)
	for _, record := range records[:count] {
		var stack []string
		frames := runtime.CallersFrames(record.Stack())
		for hasMore := true; hasMore; {
			var frame runtime.Frame
			frame, hasMore = frames.Next()
			stack = append(stack, fmt.Sprint(frame.Function, ":", frame.Line))
		}
		stacks = append(stacks, stack)
	}
	return stacks
}

func runStatic(idleCount int) {
	mutex.Lock()
	for _, function := range []func(){receiveWithLabels, send, selectEither, sleep, waitForCondition,
		readPipe, acquire, func() { recurse(recursionDepth) }} {
		go function()
	}
	// Start the runtime's workers, which the dump omits, and give the scavenger pages to release.
	garbage = bytes.Repeat([]byte{1}, 64<<20)
	garbage = nil
	runtime.GC()
	runtime.GC()
	dump := map[string]interface{}{"text": waitForDump(), "stacks": listStacks()}
	var started sync.WaitGroup
	started.Add(idleCount)
	for i := 0; i < idleCount; i++ {
		go idle(&started)
	}
	started.Wait()
	json.NewEncoder(os.Stdout).Encode(dump)
	os.Stdin.Read(make([]byte, 1))
}

func runClient(deadline time.Time, waitedNs *int64, finished *sync.WaitGroup) {
	for start := time.Now(); start.Before(deadline); start = time.Now() {
		acquire()
		atomic.AddInt64(waitedNs, int64(time.Since(start)))
		time.Sleep(2 * time.Millisecond)
		mutex.Unlock()
	}
	finished.Done()
}

func runMutex(duration time.Duration) {
	var waitedNs int64
	var finished sync.WaitGroup
	finished.Add(clientCount)
	for i := 0; i < clientCount; i++ {
		go runClient(time.Now().Add(duration), &waitedNs, &finished)
	}
	finished.Wait()
	fmt.Println(waitedNs)
}

func main() {
	number, _ := strconv.Atoi(os.Args[2])
	if os.Args[1] == "static" {
		runStatic(number)
	} else {
		runMutex(time.Duration(number) * time.Millisecond)
	}
}
