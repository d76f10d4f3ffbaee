// Loads each plugin in its arguments, and calls its Run function.
package main

import (
	"os"
	"plugin"
)

func main() {
	for _, path := range os.Args[1:] {
		loaded, err := plugin.Open(path)
		if err != nil {
			panic(err)
		}
		run, err := loaded.Lookup("Run")
		if err != nil {
			panic(err)
		}
		run.(func())()
	}
}
