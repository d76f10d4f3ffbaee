// Constants of the PHP code record, shared by BPF and the uploader (docs/spool-format.md).
#pragma once

// PHP_EVAL to PHP_REQUIRE_ONCE equal the extended_value of ZEND_INCLUDE_OR_EVAL.
enum php_kind {
	PHP_FUNCTION = 0,
	PHP_EVAL = 1,
	PHP_INCLUDE = 2,
	PHP_INCLUDE_ONCE = 4,
	PHP_REQUIRE = 8,
	PHP_REQUIRE_ONCE = 16,
	PHP_MAIN = 32,
	PHP_REGEX = 33, // PCRE2 JIT code of any pattern
};
