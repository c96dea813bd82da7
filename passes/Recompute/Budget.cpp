#include "Budget.h"

#include "headwater/Interpreter/Example.h"

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::recompute;

static constexpr StringLiteral kExample = "graph.example";

Example::Example(ModuleOp module)
    : sizes(module->getAttrOfType<DictionaryAttr>(kExample)) {}

int64_t Example::operator()(StringRef symbol) const {
  IntegerAttr size = sizes ? sizes.getAs<IntegerAttr>(symbol) : nullptr;
  return size ? size.getInt() : 1;
}

namespace {
struct MeasureExample : PassWrapper<MeasureExample, OperationPass<ModuleOp>> {
  MLIR_DEFINE_EXPLICIT_INTERNAL_INLINE_TYPE_ID(MeasureExample)

  explicit MeasureExample(const NamedTensors &batch) : batch(batch) {}
  StringRef getArgument() const override { return "measure-example"; }

  void runOnOperation() override {
    Model model = Model::get(getOperation());
    llvm::StringMap<int64_t> sizes;
    findSizes(model, batch, sizes);

    SetVector<StringRef> open;
    for (Operation &op : model.getBody())
      walkExtents(&op, [&](Extent extent) {
        extent.walkSymbols([&](Extent symbol) {
          if (!sizes.contains(symbol.getAtom()->name))
            open.insert(symbol.getAtom()->name);
        });
      });
    if (!open.empty()) {
      InFlightDiagnostic error = emitError(getOperation().getLoc());
      error << "--memory-budget needs to know the size '" << open.front()
            << "'";
      error.attachNote() << "give --data, or in Python `example`, with an "
                            "array for each input";
      return signalPassFailure();
    }

    Builder b(&getContext());
    NamedAttrList attributes;
    for (const auto &[name, size] : sizes)
      attributes.append(name, b.getI64IntegerAttr(size));
    getOperation()->setAttr(kExample, attributes.getDictionary(&getContext()));
  }

  const NamedTensors &batch;
};
} // namespace

std::unique_ptr<Pass>
recompute::createMeasureExamplePass(const NamedTensors &batch) {
  return std::make_unique<MeasureExample>(batch);
}
