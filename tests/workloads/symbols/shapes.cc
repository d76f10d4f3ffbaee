// Templates, lambdas and local classes, whose DIEs are nested in those of other functions.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <vector>

namespace geometry
{

struct Shape {
	virtual ~Shape() = default;
	virtual double area(int scale) const = 0;
};

__attribute__((noinline)) Shape *make_square(double side)
{
	struct Square : Shape {
		double side;
		double area(int scale) const override
		{
			return std::multiplies<double>()(side * side, scale);
		}
	};
	auto *square = new Square;
	square->side = side;
	return square;
}

template <typename T>
__attribute__((noinline)) T total(std::vector<T> &values, std::function<T(T)> f)
{
	std::sort(values.begin(), values.end(), [](T a, T b) { return a > b; });
	T sum = 0;
	for (T value : values)
		sum += f(value);
	return sum;
}

} // namespace geometry

int main(int argc, char **)
{
	std::vector<double> sides(argc, 2.0);
	auto area = [argc](double side) __attribute__((noinline)) {
		return geometry::make_square(side)->area(std::min(argc, 3));
	};
	std::printf("%f\n", geometry::total<double>(sides, area));
}
