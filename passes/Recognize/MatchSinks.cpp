#include "Recognize/MatchSinks.h"
#include "Recognize/Matching.h"

using namespace mlir;
using namespace headwater::graph;

SoftmaxOfKeys headwater::graph::matchSinks(SoftmaxOp softmax) {
  SoftmaxOfKeys plain = {softmax.getInput(), softmax};
  int64_t axis = softmax.getAxis();
  Value input = softmax.getInput();
  while (input.hasOneUse() && getConverted(input))
    input = getConverted(input);
  auto joined = input.getDefiningOp<ConcatOp>();
  if (!joined || !input.hasOneUse() || joined.getAxis() != axis ||
      joined.getInputs().size() != 2)
    return plain;

  Operation *user = getOnlyUser(softmax);
  while (isa_and_present<CastOp>(user) && getConverted(user->getResult(0)))
    user = getOnlyUser(user->getResult(0));
  auto keys = dyn_cast_if_present<SliceOp>(user);
  if (!keys || keys.getSteps()[axis] != 1)
    return plain;
  for (unsigned side : {0, 1}) {
    Value scores = joined.getInputs()[side],
          sinks = joined.getInputs()[1 - side];
    auto isKept = [&](int64_t other) {
      return other == axis || keys.keepsAxis(other);
    };
    if (shapeOf(sinks)[axis] == 1 && shapeOf(keys) == shapeOf(scores) &&
        keys.getStarts()[axis] == side &&
        llvm::all_of(getAxes(rankOf(keys)), isKept))
      return {scores, keys, sinks};
  }
  return plain;
}
