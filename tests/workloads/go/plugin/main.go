package main

import "workload/chain"

func Run() {
	chain.Run()
}
