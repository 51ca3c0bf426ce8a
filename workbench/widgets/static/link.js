// The page's end of the conversation with Python. `_channel.py` has the other.

const PATIENCE = 400; // milliseconds without an answer, after which the kernel is taken to be busy
const ENDED = ["restarting", "autorestarting", "terminating", "dead"];
const WAITING = "Waiting for the kernel…";
const GONE = "The kernel has stopped or restarted. Run the cell again.";

const orphans = new Set(); // the last tokens of widgets whose kernel has gone, for views that are made later

const freshToken = () => Math.random().toString(36).slice(2);

class Link {
  constructor(model, traits, onchange) {
    Object.assign(this, { model, onchange, request: null, chosen: null });
    this.state = orphans.has(this.get("choice").token) ? "gone" : "live";
    const kernel = model.widget_manager?.kernel; // JupyterLab's. Elsewhere, one that has gone only seems busy
    const end = () => this.become("gone");
    const watch = (_, status) => ENDED.includes(status) && end();
    const handlers = Object.fromEntries(traits.map((name) => [`change:_${name}`, onchange]));
    handlers["change:_heard"] = () => this.get("heard").request === this.request && this.become("live");
    for (const [event, handle] of Object.entries(handlers)) model.on(event, handle);
    kernel?.statusChanged.connect(watch);
    kernel?.disposed.connect(end);
    this.close = () => {
      for (const [event, handle] of Object.entries(handlers)) model.off(event, handle);
      kernel?.statusChanged.disconnect(watch);
      kernel?.disposed.disconnect(end);
      clearTimeout(this.timer);
    };
  }

  get(name) {
    return this.model.get(`_${name}`);
  }

  // What the controls say, whether or not Python has heard of it.
  get choice() {
    if (this.chosen?.token === this.get("choice").token) this.chosen = null;
    return this.chosen ?? this.get("choice");
  }

  // Whether Python has had all of this view's requests.
  get isHeard() {
    return this.timer == null;
  }

  // A trait, if it belongs to that.
  current(name) {
    return this.get(name).token === this.choice.token ? this.get(name) : undefined;
  }

  choose(kind, choice) {
    this.chosen = { ...choice, token: freshToken() };
    this.send(kind, this.chosen);
    this.onchange();
  }

  send(kind, more = {}) {
    this.request = freshToken();
    this.timer ??= setTimeout(() => this.become("waiting"), PATIENCE);
    try {
      this.model.send({ kind, request: this.request, ...more });
    } catch {
      this.become("gone");
    }
  }

  become(state) {
    if (state !== "waiting") this.timer = void clearTimeout(this.timer);
    if (this.state === state || this.state === "gone") return;
    if (state === "gone") orphans.add(this.get("choice").token);
    this.state = state;
    this.onchange();
  }
}

// The classes keep MathJax away from names, and the attribute keeps JupyterLab's shortcuts away from our keys.
function frame(name, ...children) {
  return html("div", { class: `wb-widget ${name} tex2jax_ignore mathjax_ignore`, "data-lm-suppress-shortcuts": "true" }, children);
}
