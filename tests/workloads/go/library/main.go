package main

import "C"
import "workload/chain"

//export Run
func Run() {
	chain.Run()
}

func main() {}
