// A small source file that takes a C++ compiler several seconds.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <regex>
#include <sstream>
#include <unordered_map>
#include <vector>

template <typename Char> size_t count_words(const std::basic_string<Char> &text)
{
	std::basic_regex<Char> word(text.substr(0, 3));
	std::map<std::basic_string<Char>, std::vector<size_t>> places;
	using Matches = std::regex_iterator<typename std::basic_string<Char>::const_iterator>;
	for (Matches m(text.begin(), text.end(), word), end; m != end; ++m)
		places[m->str()].push_back(m->position());
	for (auto &entry : places)
		std::stable_sort(entry.second.begin(), entry.second.end(), std::greater<>());
	return places.size();
}

int main(int, char **argv)
{
	std::cout << count_words(std::string(argv[1])) + count_words(std::wstring(9, L'a')) << '\n';
}
