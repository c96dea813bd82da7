// Runs library calls both by the reference loops and in a program.

#ifndef HEADWATER_TEST_UNIT_RUNTIME_LIBRARYCALLS_H
#define HEADWATER_TEST_UNIT_RUNTIME_LIBRARYCALLS_H

#include "TestProgram.h"

#include "headwater/Runtime/Host/Reference.h"

#include <random>

namespace headwater::test {

/// Commands are written with the addresses of host tensors. In the program each
/// of those is a state.
class LibraryCalls {
public:
  explicit LibraryCalls(Target target) : program(target) {}

  /// These return the address of a new tensor. Every element that is not random
  /// is NaN, so that what is left unwritten, or wrongly read, shows.
  DevicePointer random(const std::string &name, DType dtype, int64_t size);
  DevicePointer unset(const std::string &name, DType dtype, int64_t size);
  DevicePointer counts(const std::string &name, std::vector<int32_t> values);

  void add(const BoundMatmul &op);
  void add(const BoundAttention &op);
  void add(const BoundConvolution &op);

  /// Runs the program three times from the same state, and so on a GPU both
  /// directly and as a graph. Each time, every tensor but `ignored` must match
  /// the reference to `tolerance` times its largest magnitude.
  void expectSameAsReference(float tolerance, std::string_view ignored = "");

  std::unique_ptr<Session> open() const { return program.open(tensors); }

  /// The names in a profile, a line each.
  std::string getProfileNames() const;

  TestProgram program;
  NamedTensors tensors;

private:
  std::unique_ptr<format::Address> lower(DevicePointer pointer);
  std::unique_ptr<format::ViewT> lower(const BoundView &view);
  uint32_t lowerExtent(int64_t value) {
    return getIndex(program.constant(value));
  }

  std::map<std::string, BufferId> buffers;
  std::vector<std::function<void()>> references;
  std::mt19937 generator{1};
};

DevicePointer getAddress(const Tensor &tensor);

/// Whether the GPU is one that the runtime has faster kernels for.
bool hasHopper();

/// The elements of a float32, float16 or bfloat16 tensor.
std::vector<float> widen(const Tensor &tensor);

} // namespace headwater::test

#endif // HEADWATER_TEST_UNIT_RUNTIME_LIBRARYCALLS_H
