// Finds the gelus, and their gradients, that a product can take on.

#ifndef HEADWATER_PASSES_LIBRARIES_MATCHGELU_H
#define HEADWATER_PASSES_LIBRARIES_MATCHGELU_H

#include "headwater/Dialect/Graph/Builder.h"

namespace headwater {

struct GeluMatch {
  /// Of the product's type: its gelu, or the product times a gelu's slope.
  mlir::Value value;
  /// In the second case, where that slope is taken.
  mlir::Value slopeAt;
  bool isExact = false;

  explicit operator bool() const { return value != nullptr; }
};

/// A gelu of `product` that only other products read. A kernel that reads one
/// would do better to compute it.
GeluMatch matchGelu(mlir::Value product, bool mayBeExact);

/// A gelu's gradient, if nothing else reads `product`, and the gelu is that of
/// a library's product.
GeluMatch matchGeluSlope(mlir::Value product);

/// The sums of `value` over all of its rows, which have `columns` elements.
llvm::SmallVector<graph::ReduceOp> findColumnSums(mlir::Value value,
                                                  graph::Extent columns);

} // namespace headwater

#endif // HEADWATER_PASSES_LIBRARIES_MATCHGELU_H
