#include "headwater/Dialect/Graph/Builder.h"
#include "headwater/Dialect/Graph/Names.h"
#include "headwater/Pipelines.h"

#include "mlir/Pass/Pass.h"

namespace headwater {
#define GEN_PASS_DECL_SEEDOUTPUTSPASS
#define GEN_PASS_DEF_SEEDOUTPUTSPASS
#include "Gradients/Passes.h.inc"
} // namespace headwater

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

namespace {
struct SeedOutputs : headwater::impl::SeedOutputsPassBase<SeedOutputs> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(seed(Model::get(getOperation()))))
      signalPassFailure();
  }

  LogicalResult seed(Model model) {
    GraphBuilder b(model.getReturn());
    Array objective = b.scalar(0, b.getF32Type());
    for (const std::string &name : of) {
      FailureOr<Model::Result> output = findOutput(model, name);
      std::string seedName = name + kGradientSuffix.str();
      if (failed(output) || failed(checkNamesAreFree(model, seedName)))
        return failure();
      auto type = dyn_cast<ArrayType>(output->value.getType());
      if (!type || !type.isFloat())
        return emitError(model.getFunction().getLoc())
               << "cannot differentiate '" << name << "': it "
               << explainType(output->value);
      Array gradient = b(model.addArguments({{seedName, type}})[0]);
      objective = objective +
                  b.cast(b.sumAll(b(output->value) * gradient), b.getF32Type());
    }
    SmallVector<Model::Result> results = model.getResults();
    results.push_back({kObjectiveOutput, objective});
    model.setResults(results);
    return success();
  }
};
} // namespace
