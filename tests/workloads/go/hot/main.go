// Runs a hot function. With an argument, writes a runtime/pprof CPU profile to that path.
package main

import (
	"os"
	"runtime/pprof"

	"workload/hot/mixer"
	"workload/oracle"
)

func main() {
	if len(os.Args) > 1 {
		file, _ := os.Create(os.Args[1])
		pprof.StartCPUProfile(file)
		defer pprof.StopCPUProfile()
	}
	for oracle.IsBelowCPUTime(600) {
		mixer.Work()
	}
}
