// Plays the same scripts as driver.c, through the JavaScript wrapper: node driver.mjs NAME
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [RUN, FLUSH, PROCESS, SET] = [1, 2, 3, 4];
const [SIZE, INPUT] = [0, 1];
const name = process.argv[2];
const { default: Model } = await import(pathToFileURL(`${name}.mjs`));
const model = new Model(readFileSync(`${name}.wasm`));
const script = readFileSync("script");
const results = [];
let position = 0;

const take = (length) => script.subarray(position, (position += length));
const nextNumber = () => Number(take(8).readBigUInt64LE());
const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);

function arraysFor(call) {
  if (call === SET) return [model.settings.values];
  if (call === RUN || call === PROCESS) return [model.inputs, model.outputs, model.shapes].flatMap((group) => Object.values(group ?? {}));
  if (call !== FLUSH) return [];
  const frames = Object.values(model.lastFrames);
  const all = new Uint32Array(frames[0].buffer, frames[0].byteOffset, frames.length);
  return [...Object.values({ ...model.inputs, ...model.lastInputs }), ...Object.values(model.lastOutputs), all];
}

while (position < script.length) {
  const call = nextNumber();
  const [arrays, sizes, outputs] = [arraysFor(call).map(bytesOf), [], []];
  for (let count = nextNumber(); count > 0; count--) {
    const [kind, number] = [nextNumber(), nextNumber()];
    if (kind === SIZE) sizes.push(number);
    else if (kind === INPUT) take(number).copy(arrays.shift());
    else outputs.push(arrays.shift().fill(0xff).subarray(0, number));
  }
  let status = 0;
  try {
    model[["reset", "run", "flush", "process", "set", "rewind"][call]](...sizes);
  } catch (error) {
    if (!error.status) throw error;
    status = error.status;
  }
  results.push(bytesOf(Int32Array.of(status)), ...(status ? [] : outputs.map((output) => output.slice())));
}
writeFileSync("results", Buffer.concat(results));
