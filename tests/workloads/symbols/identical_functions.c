// Two identical functions for the linker to fold, and one function with an alias. Valid C and C++.
#define BODY                                \
	for (int i = 0; i < n; i++)         \
		total = total * 31 + i / 3; \
	return total

__attribute__((noinline)) int price_with_tax(int n, int total)
{
	BODY;
}

__attribute__((noinline)) int price(int n, int total)
{
	BODY;
}

#ifdef __cplusplus
struct cart {
	cart(int n);
	int items;
};

cart::cart(int n) : items(7 * n)
{
}
#else
int cart(int n)
{
	return 7 * n;
}

int basket(int n) __attribute__((weak, alias("cart")));
#endif

int main(int argc, char **argv)
{
	return price(argc, 1) + price_with_tax(argc, 2);
}
