// Makes one transpose of several that bring the last axis back, as those do
// that cut an image into patches. Kernels then read whole vectors, and nothing
// is stored in an order that only holds on the way.

#include "Layout/Transposes.h"
#include "Recognize/Layout.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

/// The transpose next to one only says that it is stored with its channels
/// last.
static bool isConvolution(Operation *op) {
  return isa_and_present<ConvOp, ConvTransposeOp>(op);
}

static void compose(TransposeOp op) {
  if (op.getType().getNumElements() == 1 ||
      llvm::any_of(op->getUsers(), isConvolution))
    return;
  IndexSpace space;
  const Placed result = space.add(op);
  auto getLast = [&](const Placed &placed) {
    return space.getLeaves(placed.layout).back();
  };
  SmallVector<Type> casts;
  std::optional<Placed> source = space.stepUp(result);
  while (source && getLast(*source) != getLast(result)) {
    Operation *step = source->value.getDefiningOp();
    if (auto cast = dyn_cast_if_present<CastOp>(step)) {
      casts.push_back(elementTypeOf(cast));
      source->value = cast.getInput();
    } else if (isa_and_present<ReshapeOp, TransposeOp>(step)) {
      source = space.stepUp(*source);
    } else {
      return;
    }
  }
  if (!source || source->value == op.getInput() ||
      isConvolution(source->value.getDefiningOp()))
    return;

  GraphBuilder b(op);
  Value elements = space.arrange(b, *source, result.layout);
  for (Type type : llvm::reverse(casts))
    elements = b.cast(elements, type);
  op.replaceAllUsesWith(elements);
}

void headwater::graph::composeTransposes(Operation *root) {
  llvm::for_each(collect<TransposeOp>(root), compose);
  eraseDeadOps(root);
}
