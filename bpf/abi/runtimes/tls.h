// The access model of a thread-local variable, which the examiner passes to BPF in the layout of
// the file that defines the variable.
#pragma once

#include <linux/types.h>

enum tls_model {
	TLS_LOCAL_EXEC,	  // `offset` is the variable's offset from the thread pointer
	TLS_INITIAL_EXEC, // `offset` locates a GOT entry with that offset
	TLS_DESCRIPTOR,	  // `offset` locates a resolver function and its argument
	TLS_DYNAMIC,	  // `offset` locates a module id and an offset in its TLS block
};

struct tls_variable {
	__s64 offset;
	__u32 model; // enum tls_model
	__u32 musl;  // 0: the file is linked against glibc
};
