const PAGE = 65536;

/** An instance, with the memory that it imported. */
class Instantiated {
  constructor(instance, env) {
    this.exports = instance.exports;
    this.memory = env.__linear_memory;
  }
}

/**
 * One instance of the model, with memory of its own. It uses nothing that an AudioWorklet lacks: compile the
 * module on the main thread, hand it over in `processorOptions`, and construct this in the processor.
 *
 * `inputs` and `outputs` hold typed arrays that never move. Fill the inputs, call `run`, and read the outputs.
 */
export default class Model {
  #exports;

  /** As the constructor, without blocking. On a page's main thread, Chromium allows no other way past 8 MB. */
  static async load(module) {
    const env = environment();
    const compiled = module instanceof WebAssembly.Module ? module : await WebAssembly.compile(module);
    return new this(new Instantiated(await WebAssembly.instantiate(compiled, { env }), env));
  }

  /** `module` is a WebAssembly.Module, or the bytes of the .wasm file. */
  constructor(module) {
    const { exports, memory } = module instanceof Instantiated ? module : instantiate(module);
    this.#exports = exports;
    for (const [group, arrays] of Object.entries(LAYOUT.arrays)) {
      const views = arrays.map(([name, Type, start, length]) => [name, new Type(memory.buffer, start, length)]);
      this[group] = Object.freeze(Object.fromEntries(views));
    }
    if (this.#exports.$memory_size?.() !== $memory_bytes) {
      throw new Error("This .wasm file was not exported together with this wrapper.");
    }
    this.reset();
  }

  /** Starts a new stream. */
  reset() {
    this.#exports.$init(LAYOUT.memory);
  }
$methods}

function environment() {
  return {
    __linear_memory: new WebAssembly.Memory({ initial: Math.ceil(LAYOUT.end / PAGE) }),
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, LAYOUT.memory),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 1 }),
  };
}

function instantiate(module) {
  const env = environment();
  const compiled = module instanceof WebAssembly.Module ? module : new WebAssembly.Module(module);
  return new Instantiated(new WebAssembly.Instance(compiled, { env }), env);
}

function check(status) {
  if (status !== 0) throw Object.assign(new RangeError(ERRORS[status]), { status });
}

/** WebAssembly would take a missing size as 0, and wrap a huge one around. */
function whole(size) {
  if (!Number.isInteger(size)) throw new TypeError("each size must be given, as a whole number");
  return size === size >>> 0 ? size : -1;
}
