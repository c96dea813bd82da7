// A convolution is a product of polynomials, transposed. The factors are their
// values at a few points and at infinity, and Lagrange's formula leads back.

#include "Winograd.h"

#include <cmath>

using namespace mlir;
using namespace headwater;
using namespace headwater::exporter;
using namespace headwater::graph;

using Row = SmallVector<double>;

/// The points of larger tiles lie close to 1 and -1, which rounds least.
static Row getPoints(int64_t tile) {
  assert((tile == 2 || tile == 4) && "no points for such a tile");
  return tile == 2 ? Row{0, 1, -1} : Row{0, 0.625, -0.625, 1.5, -1.5};
}

/// The `size` coefficients of the product of all x - root, the lowest first.
static Row expand(ArrayRef<double> roots, size_t size) {
  Row terms(size, 0);
  terms[0] = 1;
  for (double root : roots)
    for (size_t power : llvm::reverse(llvm::seq(size)))
      terms[power] = (power > 0 ? terms[power - 1] : 0) - root * terms[power];
  return terms;
}

static Row getPowers(double point, int64_t count, double factor = 1) {
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t power) {
    return factor * std::pow(point, power);
  });
}

Winograd::Winograd(int64_t tile) : tile(tile) {
  Row points = getPoints(tile);
  for (double point : points) {
    Row others = points;
    llvm::erase(others, point);
    double distances = 1;
    for (double other : others)
      distances *= point - other;
    input.push_back(expand(others, getPatch()));
    kernel.push_back(getPowers(point, kTaps, 1 / distances));
    output.push_back(getPowers(point, tile));
  }
  // At infinity, only the highest power counts.
  input.push_back(expand(points, getPatch()));
  kernel.emplace_back(kTaps, 0).back() = 1;
  output.emplace_back(tile, 0).back() = 1;
}

/// Multiplies both sides of each square by `matrix`, or by its transpose to go
/// `back` from the products.
static Array multiplySides(Array squares, ArrayRef<Row> matrix,
                           bool back = false) {
  int64_t rows = std::ssize(matrix), columns = std::ssize(matrix.front());
  if (back)
    std::swap(rows, columns);
  auto get = [&](int64_t row, int64_t column) {
    return back ? matrix[column][row] : matrix[row][column];
  };
  SmallVector<float> both;
  for (int64_t row : llvm::seq(rows * rows))
    for (int64_t column : llvm::seq(columns * columns))
      both.push_back(static_cast<float>(get(row / rows, column / columns) *
                                        get(row % rows, column % columns)));
  GraphBuilder &b = squares.getBuilder();
  auto type =
      RankedTensorType::get({rows * rows, columns * columns}, b.getF32Type());
  enum Label : uint8_t { To, From, X, Y };
  return b.matmul(b.constant(DenseElementsAttr::get(type, ArrayRef(both))),
                  {To, From}, squares, {From, X, Y}, {To, X, Y});
}

Array Winograd::fromInput(Array patches) const {
  return multiplySides(patches, input);
}

Array Winograd::fromKernel(Array taps) const {
  return multiplySides(taps, kernel);
}

Array Winograd::fromOutput(Array tiles) const {
  return multiplySides(tiles, output);
}

Array Winograd::toKernel(Array products) const {
  return multiplySides(products, kernel, /*back=*/true);
}

Array Winograd::toOutput(Array products) const {
  return multiplySides(products, output, /*back=*/true);
}
