// Decodes the profile that html.c embedded in the page. The viewer's scripts share one scope.

/**
 * @typedef {object} View a set of sample kinds that are shown together
 * @property {number} kinds bit mask of sample kinds
 * @property {string} unit of the weights, such as "nanoseconds" or "bytes"; "" for counts of samples
 * @property {number} periodic 1 if the samples are taken at a fixed period of CPU time
 * @property {number} hasValues 1 if the weights are the samples' values, not their counts
 * @property {number} snapshot 1 if the samples are the last snapshot of each process
 * @property {number} concurrent 1 if a sample adds up the time of several tasks
 * @property {string} name
 * @property {string} title
 * @property {string} valueLabel "CPU" in "1.25 s of CPU"
 * @property {string} sampleNoun
 */

/**
 * @typedef {object} Source the embedded lines of one function in one file
 * @property {number} name a string index
 * @property {number} file a string index
 * @property {number} mapping
 * @property {string | null} problem why `lines` is empty
 * @property {number} mayBeStale 1 if the file was modified after the recording
 * @property {[number, string][]} lines
 */

/**
 * @typedef {object} Summary
 * @property {number} comparing 1 if some samples are the base of a comparison
 * @property {number} imported 1 if the samples have an imported type, whose values are their counts
 * @property {View[]} views
 * @property {string[]} oneSidedViews titles of the views that only one side of a comparison has
 * @property {string} view the name of the initial view
 * @property {number} intervalKinds bit mask of the kinds whose samples are time intervals
 * @property {number} scaling
 * @property {string} groupedBy the grouping at the top level of the tree
 * @property {number} grouped 1 if --by requested that grouping
 * @property {number} periodMs
 * @property {number} originMs start time of bucket 0
 * @property {number} stepMs
 * @property {number} bucketCount
 * @property {{startMs: number, endMs: number}[]} sides the current side, then the base
 * @property {{name: string, hue: number}[]} types
 * @property {[string, number][]} lost
 * @property {string[]} truncations the reasons; index 0 is for complete stacks
 * @property {[string, number][]} incidents
 * @property {number} allFrames 1 if the page starts with all frames
 * @property {number} hiddenFrame the index of the frame "[hidden]"
 * @property {Source[]} sources
 * @property {string[]} strings
 */

/**
 * @typedef {object} Func
 * @property {string} name unique within its object
 * @property {string} shortName
 * @property {string} fullName
 * @property {string} object
 * @property {string} type
 * @property {boolean} symbolized
 * @property {boolean} own whether it is the user's code, and not a library's or the system's
 * @property {boolean} synthetic whether it is a marker, such as a group or "[hidden]"
 */

class Reader {
  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    this.bytes = bytes;
    this.offset = 0;
  }

  readNumber() {
    let value = 0;
    for (let scale = 1;; scale *= 128) {
      const byte = this.bytes[this.offset++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  }

  /** @returns {Summary} */
  readSummary() {
    const size = this.readNumber();
    return JSON.parse(
        new TextDecoder().decode(this.bytes.subarray(this.offset, (this.offset += size))));
  }

  /**
   * @template {string} Index
   * @template {string} [Amount=never]
   * @param {Index[]} indices names of the leading, 32-bit columns
   * @param {Amount[]} amounts names of the trailing columns, which may exceed 32 bits
   * @returns {Record<Index, Uint32Array> & Record<Amount, Float64Array> & {length: number}}
   */
  readTable(indices, amounts = []) {
    const length = this.readNumber();
    const narrow = indices.map(() => new Uint32Array(length));
    const wide = amounts.map(() => new Float64Array(length));
    for (let row = 0; row < length; row++) {
      for (let i = 0; i < narrow.length; i++) narrow[i][row] = this.readNumber();
      for (let i = 0; i < wide.length; i++) wide[i][row] = this.readNumber();
    }
    const columns = [...narrow, ...wide];
    const entries = [...indices, ...amounts].map((name, i) => [name, columns[i]]);
    return {...Object.fromEntries(entries), length};
  }
}

/** Assigns consecutive IDs to distinct keys, in insertion order. */
class Interner {
  constructor() {
    /** @type {Map<string, number>} */
    this.ids = new Map();
    /** @type {string[]} */
    this.keys = [];
  }

  /** @param {string} key */
  intern(key) {
    let id = this.ids.get(key);
    if (id === undefined) this.ids.set(key, (id = this.keys.push(key) - 1));
    return id;
  }
}

class Profile {
  /** @param {Reader} reader */
  constructor(reader) {
    this.summary = reader.readSummary();
    this.strings = this.summary.strings;
    this.mappings = reader.readTable(["path", "buildId", "goBuildId", "htlhash"]);
    // The stacks with all frames, then the default ones if they differ.
    this.treeTables = Array.from({length: reader.readNumber()}, () => ({
      nodes: reader.readTable(["parentDistance", "frame"]),
      leaves: reader.readTable(["node"]),
    }));
    this.frames = reader.readTable([
      "name", "shortName", "fullName", "object", "file", "line", "mapping", "type", "inlined",
      "symbolized", "synthetic", "own"
    ]);
    this.labels = reader.readTable(["set", "key", "value"]);
    this.processes = reader.readTable(["pid", "name", "container"]);
    this.samples =
        reader.readTable(["process", "tid", "thread", "labels", "baseline", "kind", "truncated"],
            ["count", "value"]);
    this.events = reader.readTable(["bucket", "sample"], ["count", "value"]);

    this.view = this.findView(null);
    /** @type {Func[]} */
    this.functions = [];
    this.functionByFrame = this.findFunctions();
    /** @type {CallTree[]} built on first use */
    this.trees = [];
    /** @type {Facet} */
    this.threads = createThreadFacet(this);
  }

  /** @param {boolean} allFrames */
  getTree(allFrames) {
    const index = allFrames ? 0 : this.treeTables.length - 1;
    const {nodes: {parentDistance, frame}, leaves} = this.treeTables[index];
    return (this.trees[index] ??= new CallTree(
                this, parentDistance.map((distance, node) => node - distance), frame, leaves.node));
  }

  /** @param {string | null} name @returns {View} */
  findView(name) {
    const {views, view} = this.summary;
    return views.find((other) => other.name === name) ?? this.findView(view);
  }

  get isTimed() {
    return this.view.unit === "nanoseconds";
  }

  get sampleWeights() {
    return this.view.hasValues ? this.samples.value : this.samples.count;
  }

  get eventWeights() {
    return this.view.hasValues ? this.events.value : this.events.count;
  }

  /** @param {number} sample */
  isInterval(sample) {
    return (this.summary.intervalKinds >> this.samples.kind[sample]) & 1;
  }

  /**
   * An interval sample is timestamped at its end, and covers the preceding buckets.
   * @param {number} event
   * @returns {number} the first bucket that it covers
   */
  getFirstBucket(event) {
    const {bucket, sample, count, value} = this.events;
    if (!this.isInterval(sample[event])) return bucket[event];
    const length = Math.round(value[event] / count[event] / (this.summary.stepMs * 1e6));
    return clamp(bucket[event] + 1 - length, 0, bucket[event]);
  }

  /** @returns {Uint32Array} the function of each frame */
  findFunctions() {
    const {name, shortName, fullName, object, type, symbolized, synthetic, own} = this.frames;
    const interner = new Interner();
    return name.map((_, frame) => {
      const typeName = this.summary.types[type[frame]].name;
      const id = interner.intern(`${name[frame]} ${object[frame]} ${typeName === "group"}`);
      const displayName = frame ? this.strings[name[frame]] : "all";
      this.functions[id] ??= {
        name: displayName,
        shortName: this.strings[shortName[frame]] || displayName,
        fullName: this.strings[fullName[frame]] || displayName,
        object: this.strings[object[frame]],
        type: typeName,
        symbolized: symbolized[frame] === 1,
        synthetic: synthetic[frame] === 1,
        own: own[frame] === 1,
      };
      return id;
    });
  }

  /** @param {number[]} functions @returns {Uint8Array} 1 for each frame of one of them */
  selectFrames(functions) {
    return Uint8Array.from(
        this.functionByFrame, (func) => Number(func > 0 && functions.includes(func)));
  }

  /** @param {string} base64 */
  static async decode(base64) {
    const binary = atob(base64);
    const compressed = new Uint8Array(binary.length);
    for (let i = 0; i < binary.length; i++) compressed[i] = binary.charCodeAt(i);
    const gunzip = new (/** @type {any} */ (window).DecompressionStream)("gzip");
    const bytes =
        await new Response(new Response(compressed).body?.pipeThrough(gunzip)).arrayBuffer();
    return new Profile(new Reader(new Uint8Array(bytes)));
  }
}
