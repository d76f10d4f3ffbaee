// The first byte of a Perl code record (docs/spool-format.md).
#pragma once

enum perl_code {
	PERL_CODE_MAIN,
	PERL_CODE_EVAL,
	PERL_CODE_SUB,
	PERL_CODE_LEXICAL_SUB,
};
