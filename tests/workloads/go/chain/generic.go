//go:build go1.18
// +build go1.18

package chain

//go:noinline
func apply[F ~func()](f F) {
	f()
}
