// NCCL's data types and reductions.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>

#include <algorithm>
#include <type_traits>

namespace sim {

template <class Function>
auto with_type(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8:
      return function(int8_t());
    case ncclInt32:
      return function(int32_t());
    case ncclUint32:
      return function(uint32_t());
    case ncclInt64:
      return function(int64_t());
    case ncclUint64:
      return function(uint64_t());
    case ncclFloat16:
      return function(c10::Half());
    case ncclBfloat16:
      return function(c10::BFloat16());
    case ncclFloat32:
      return function(float());
    case ncclFloat64:
      return function(double());
    default:
      return function(uint8_t());  // The 8-bit floats can be moved, but not reduced.
  }
}

inline size_t width(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

// Folds `ranks` consecutive blocks of `count` elements, in rank order.
inline void reduce(void* result, const void* blocks, int ranks, size_t count, ncclDataType_t type,
                   ncclRedOp_t op) {
  with_type(type, [&]<class T>(T) {
    using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    for (size_t i = 0; i < count; ++i) {
      Wide total = static_cast<const T*>(blocks)[i];
      for (int rank = 1; rank < ranks; ++rank) {
        Wide value = static_cast<const T*>(blocks)[rank * count + i];
        if (op == ncclMax)
          total = std::max(total, value);
        else if (op == ncclMin)
          total = std::min(total, value);
        else
          total = op == ncclProd ? total * value : total + value;
      }
      static_cast<T*>(result)[i] = op == ncclAvg ? total / ranks : total;
    }
  });
}

}  // namespace sim
