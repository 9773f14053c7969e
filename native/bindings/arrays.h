// What the bindings take and give.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <span>
#include <stdexcept>

#include "quant/formats.h"

namespace numadeck {

namespace nb = nanobind;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
std::span<T> span_of(const std::optional<Array<T>>& array) {
  return array ? span_of(*array) : std::span<T>();
}

template <class T>
nb::ndarray<nb::numpy, T> new_array(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (size_t length : shape) count *= length;
  T* values = new T[count];
  return {values, shape,
          nb::capsule(values, [](void* p) noexcept { delete[] static_cast<T*>(p); })};
}

inline Format format_named(const std::string& name) {
  for (int index = 0; index < kFormatCount; ++index) {
    if (name == kLayouts[index].name) return Format{index};
  }
  throw std::invalid_argument("unknown name " + name);
}

}  // namespace numadeck
