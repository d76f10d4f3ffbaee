// Runs a PHP script with the shared library: embedder SCRIPT ARGUMENT...

// Referencing this, as the embedding macros do, creates a copy relocation in the executable.
extern char executor_globals[];

int php_embed_init(int argc, char **argv);
void php_embed_shutdown(void);
void zend_stream_init_filename(void *handle, const char *filename);
int php_execute_script(void *handle);

int main(int argc, char **argv)
{
	if (argc < 2 || php_embed_init(argc - 1, argv + 1) < 0)
		return 1;
	void *handle[32];
	zend_stream_init_filename(handle, argv[1]);
	php_execute_script(handle);
	php_embed_shutdown();
	return *(volatile char *)executor_globals & 0;
}
