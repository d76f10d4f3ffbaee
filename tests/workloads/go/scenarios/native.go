package main

// void c_spin(void), c_memset(void), c_call_back(int depth), c_start_thread(void);
// void c_nothing(void), c_bounce(void);
import "C"

//go:noinline
func callC() {
	C.c_spin()
	C.c_memset()
}

//export calledBack
func calledBack(depth C.int) {
	if depth > 0 {
		C.c_call_back(depth - 1)
		return
	}
	spin()
	C.c_spin()
}

//export doNothing
func doNothing() {}

//go:noinline
func nestedCallbacks() {
	C.c_call_back(1)
}

//go:noinline
func foreignThread() {
	C.c_start_thread()
}

// cgoTransitions spends its time in the stack switches between Go and C.
//
//go:noinline
func cgoTransitions() {
	for i := 0; i < 1000; i++ {
		C.c_nothing()
	}
	C.c_bounce()
}

//export Run
func Run() {
	main()
}
