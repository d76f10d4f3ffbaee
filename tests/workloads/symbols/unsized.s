# An exported function without a size. The hidden code after it must not be attributed to it.
	.text
	.globl unsized
	.type unsized, @function
unsized:
	nop
	nop
	ret
	.section .note.GNU-stack, "", @progbits
