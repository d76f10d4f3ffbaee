// Cannot write a heap profile, so the linker switches its memory sampling off.
package main

import (
	"os"
	"time"
)

func main() {
	os.Stdout.WriteString("started\n")
	time.Sleep(time.Hour)
}
