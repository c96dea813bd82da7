// A fixture that builds a graph, runs its kernels on a device, and compares
// their results with the interpreter's.

#ifndef HEADWATER_TEST_UNIT_KERNELS_KERNELTEST_H
#define HEADWATER_TEST_UNIT_KERNELS_KERNELTEST_H

#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Model.h"
#include "headwater/Runtime/Session.h"

#include <gtest/gtest.h>

#include <map>

namespace headwater::graph {

class KernelTest : public testing::TestWithParam<Target> {
protected:
  using Sizes = std::map<std::string, int64_t, std::less<>>;
  using Values = std::vector<mlir::Value>;

  KernelTest();

  /// An input whose elements are drawn from `low` up to `high`.
  Array input(const Shape &shape, mlir::Type type = {}, double low = -2,
              double high = 2);
  /// A vector with these elements.
  Array given(const std::vector<double> &elements, mlir::Type type);
  /// The same elements, in a buffer that a later kernel may overwrite.
  Array stored(Array value);

  /// Compiles the graph, with `outputs` as its results.
  void compile(const Values &outputs);
  absl::StatusOr<NamedTensors> call(const Sizes &sizes = {});
  /// Compiles once, and expects the interpreter's results for all sizes.
  void check(const Values &outputs, const std::vector<Sizes> &allSizes = {{}});

  /// The number of kernels that were compiled, apart from scatters.
  size_t countKernels();
  size_t countJoins();
  std::vector<double> getNumbers(const Tensor &tensor);

  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  GraphBuilder b;
  mlir::Type f16, bf16, f32, f64, i1, i8, i32, i64, ui8, ui64;
  const Extent m = Extent::symbol("m"), n = Extent::symbol("n");

private:
  struct Input {
    ArrayType type;
    double low, high;
    std::vector<double> elements;
  };
  NamedTensors makeInputs(const Sizes &sizes);
  void expectClose(const Tensor &actual, const Tensor &expected);

  mlir::OwningOpRef<mlir::ModuleOp> module, compiled;
  std::vector<Input> inputs;
  std::unique_ptr<Session> session;
};

} // namespace headwater::graph

#endif // HEADWATER_TEST_UNIT_KERNELS_KERNELTEST_H
