package main

func Fib(n int) int {
	if n < 2 {
		return n
	}
	return Fib(n-1) + Fib(n-2)
}

func Run() {
	for i := 0; i < 10; i++ {
		Fib(32)
	}
}
