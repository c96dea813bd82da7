// What LLVM cannot compile is an error, and no end of the process.

#include "LaneKernel.h"

#include <gmock/gmock.h>

using namespace headwater::codegen;

TEST(Failure, AnErrorOfTheCodeGeneratorIsReturned) {
  KernelSource source = LaneKernel{"%z = llvm.call @absent(%x) : ($in) -> $out",
                                   "f32", "f32", 1, getOldestCpu()}
                            .getSource();
  source.bodies[0] += R"(
    llvm.func @absent(f32) -> f32
        attributes {passthrough = [["dontcall-error", "out of reach"]]})";
  absl::Status status = compileKernel(source, getOldestCpu()).status();
  EXPECT_TRUE(absl::IsInternal(status));
  EXPECT_THAT(status.message(), testing::HasSubstr("out of reach"));
}
