package main

import "workload/chain"

func main() {
	chain.Run()
}
