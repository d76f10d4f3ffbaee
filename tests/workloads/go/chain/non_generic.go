//go:build !go1.18
// +build !go1.18

package chain

//go:noinline
func apply(f func()) {
	f()
}
