// Defines the two symbols that tch and the shim would otherwise need from a libstdc++ newer than manylinux_2_28's.
#include <new>
#include <sstream>

template std::ostringstream::basic_ostringstream();
#if _GLIBCXX_RELEASE >= 11
__attribute__((weak)) void std::__throw_bad_array_new_length() { throw std::bad_array_new_length(); }
#endif
