// Calls the functions of gaps/opaque.c, which must be preloaded.
package main

// #cgo LDFLAGS: -ldl
// #include <dlfcn.h>
// #include <sys/stat.h>
// extern void calledBack(void);
// static inline void call_opaquely(void) {
// 	((void (*)(void (*)(void)))dlsym(0, "opaque_call"))(calledBack);
// }
import "C"

//go:noinline
func inner() {
	C.mkdir(C.CString("spin"), 0)
}

//export calledBack
func calledBack() {
	inner()
}

//go:noinline
func outer() {
	C.call_opaquely()
}

func main() {
	C.mkdir(C.CString("spin-in-thread"), 0)
	outer()
}
