// Lets a NumPy vector or matrix, or None, be passed where a View is expected. Nothing is copied.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "runtime/context.h"

namespace nanobind::detail {

template <class T>
struct type_caster<warmline::View<T>> {
  NB_TYPE_CASTER(warmline::View<T>, const_name("numpy.ndarray"))

  bool from_python(handle source, uint32_t, cleanup_list*) noexcept {
    if (source.is_none()) return true;
    ndarray<T, device::cpu> array;
    if (!try_cast(source, array, false) || array.ndim() < 1 || array.ndim() > 2) return false;
    const size_t last = array.ndim() - 1;
    const size_t rows = last ? array.shape(0) : 1, width = array.shape(last);
    const int64_t stride = rows > 1 ? array.stride(0) : width;
    if (!rows || !width || rows > INT_MAX || width > INT_MAX) return false;
    const bool is_repeated = stride == 0 && std::is_const_v<T>;
    if ((width > 1 && array.stride(last) != 1) || (stride < int64_t(width) && !is_repeated))
      return false;
    // Bytes are read as floats and integers too.
    if ((uintptr_t(array.data()) | stride * sizeof(T)) % alignof(float)) return false;
    value = {array.data(), int(rows), int(width), size_t(stride),
             std::make_shared<decltype(array)>(array)};
    return true;
  }
};

}  // namespace nanobind::detail
