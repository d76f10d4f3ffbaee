// Calls descend 20 x 101 times, on new goroutine stacks that must grow during the recursion.
package main

//go:noinline
func descend(depth int) int {
	var padding [100]int
	if depth > 0 {
		padding[depth%100] = descend(depth - 1)
	}
	return padding[depth%7]
}

func main() {
	done := make(chan int)
	for i := 0; i < 20; i++ {
		go func() { done <- descend(100) }()
		<-done
	}
}
