// No C++ exception may cross into Rust. A fallible function returns null on success, or else an error message that
// the caller frees with zrl_text_free.
#pragma once

#include <c10/util/Exception.h>

#include <cstring>

template <class Body>
char* guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("unknown C++ exception");
  }
}
