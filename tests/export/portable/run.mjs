// Runs the calls in a JSON file through onnxruntime-web, carrying the state, and prints the outputs.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

ort.env.wasm.numThreads = 1;
const [model, file] = process.argv.slice(2);
const session = await ort.InferenceSession.create(readFileSync(model), { executionProviders: ["wasm"] });
const state = {};
const results = [];
for (const call of JSON.parse(readFileSync(file))) {
  const feeds = { ...state };
  for (const [name, { type, data, dims }] of Object.entries(call)) feeds[name] = new ort.Tensor(type, data, dims);
  const result = {};
  for (const [name, tensor] of Object.entries(await session.run(feeds))) {
    if (name.startsWith("next_state.")) state[name.slice("next_".length)] = tensor;
    else result[name] = { data: Array.from(tensor.data, Number), dims: tensor.dims };
  }
  results.push(result);
}
console.log(JSON.stringify(results));
