#include "headwater/Driver/Statistics.h"

#include "headwater/Dialect/Plan/Cost.h"
#include "headwater/Interpreter/Example.h"

#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassInstrumentation.h"

#include <fmt/format.h>

using namespace mlir;
using namespace headwater;
using namespace headwater::graph;

class Statistics::Recorder : public PassInstrumentation {
public:
  explicit Recorder(Statistics &statistics) : statistics(statistics) {}

  void runBeforePass(Pass *pass, Operation *op) override {
    std::vector<Record> &records = statistics.records;
    StringRef name = pass->getArgument();
    bool cleansUp = name == "simplify" && !records.empty() &&
                    records.back().pass != "inline-nodes";
    if (cleansUp)
      return;
    Work work = statistics.endRecord(Model::get(cast<ModuleOp>(op)));
    records.push_back({name.str(), work, work});
  }

private:
  Statistics &statistics;
};

Work Statistics::endRecord(Model model) {
  Work work = measure(model);
  if (!records.empty())
    records.back().after = work;
  return work;
}

std::unique_ptr<PassInstrumentation> Statistics::createRecorder() {
  return std::make_unique<Recorder>(*this);
}

int64_t Statistics::lookup(StringRef symbol) const {
  auto found = symbols.find(symbol);
  return found == symbols.end() ? kAssumedExtent : found->second;
}

void Statistics::bindSymbols(Model model) {
  isGuessing = isGuessing || !findSizes(model, batch, symbols, patience);
  // Without data, every element of every input is taken to count.
  for (ReadExtentOp read : model.getBody().getOps<ReadExtentOp>())
    symbols.try_emplace(read.getCount().getAtom()->name,
                        kAssumedExtent * kAssumedExtent);
}

Work Statistics::measure(Model model) {
  bindSymbols(model);
  auto evaluate = [&](Extent extent) {
    return static_cast<double>(
        extent.evaluate([&](StringRef name) { return lookup(name); }));
  };
  Work work;
  Attribute group;
  for (Operation &op : model.getBody()) {
    auto [bytes, flops] = plan::getCost(&op);
    if (bytes == 0 || isa<ConstantOp>(op))
      continue;
    Attribute previous = std::exchange(group, op.getAttr("plan.group"));
    work.ops += !group || group != previous;
    work.bytes += evaluate(bytes);
    work.flops += evaluate(flops);
  }
  return work;
}

std::string headwater::formatQuantity(double value) {
  StringRef prefixes = " kMGTPE";
  for (; value >= 999.5 && prefixes.size() > 1; value /= 1000)
    prefixes = prefixes.drop_front();
  return fmt::format("{:.3g} {}", value, prefixes.take_front().trim().str());
}

std::string Statistics::summarize() const {
  std::string text;
  for (const auto &[pass, before, after] : records) {
    SmallVector<std::string> gains;
    auto addGain = [&](double from, double to, StringRef what) {
      double share = 100 * (from - to) / from;
      if (share >= 0.05 && !isGuessing)
        gains.push_back(fmt::format("{:.1f}% of the {}", share, what.str()));
    };
    if (after.ops < before.ops)
      gains.push_back(
          fmt::format("{} of {} ops", before.ops - after.ops, before.ops));
    addGain(before.flops, after.flops, "flops");
    addGain(before.bytes, after.bytes, "memory traffic");
    // Other passes only bring the graph into another form.
    if (!gains.empty() && pass != "call-libraries" && pass != "decompose")
      text += fmt::format("{} removed {}\n", pass, llvm::join(gains, ", "));
  }
  return text;
}
