// What a terminal would be left showing of one stream, without its colours.

const SEQUENCE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|([ -/]*[0-~]))/;
const TOKEN = new RegExp(`${SEQUENCE.source}|([\\0-\\x1f\\x7f])|[^\\0-\\x1f\\x7f]+`, "g");
/** A sequence whose end is in the next chunk. */
const UNFINISHED = /\x1b(?:\[[0-?]{0,99}[ -/]{0,9}|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]{0,9})$/;
/** A job has no real screen, so one that clears it, or moves far, is taken to have this one. */
const [HEIGHT, WIDTH] = [50, 200];
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

export class Screen {
  /** Each has its `text`, and the `order` of the write that last changed it. */
  rows = [{ text: "", order: 0 }];
  row = 0;
  column = 0;
  order = 0;
  held = "";
  saved = null;

  write(output, order = 0) {
    const text = this.held + output;
    this.held = text.match(UNFINISHED)?.[0] ?? "";
    this.order = order;
    const whole = text.slice(0, text.length - this.held.length);
    for (const [token, numbers, command, escape, control] of whole.matchAll(TOKEN)) {
      if (command) /^[<-?]/.test(numbers) || this.obey(command, ...numbers.split(";").map(Number));
      else if (escape) this.obey({ 7: "s", 8: "u", M: "A", D: "B", E: "E" }[escape], 0);
      else if (control) this.obey(control, 0);
      else if (token[0] !== "\x1b") this.put(token);
    }
    return this;
  }

  /** The rows, less the blank ones that only the cursor has been on at either end. */
  shown() {
    const written = (row) => row.text.trim();
    return this.rows.slice(Math.max(0, this.rows.findIndex(written)), this.rows.findLastIndex(written) + 1);
  }

  /** Forgets all but so many rows and characters. */
  keep(rows, characters) {
    for (const [at, row] of this.rows.entries()) {
      const over = Math.max(0, row.text.length - characters);
      row.text = row.text.slice(over);
      if (at === this.row) this.column = Math.max(0, this.column - over);
    }
    let room = 2 * characters;
    const tooEarly = this.rows.findLastIndex((row) => (room -= row.text.length) < 0);
    const dropped = Math.max(tooEarly + 1, this.rows.length - rows);
    this.rows.splice(0, dropped);
    this.row = Math.max(0, this.row - dropped);
  }

  put(text) {
    const [row, { column }] = [this.rows[this.row], this];
    if (column === row.text.length) row.text += text;
    else {
      const [before, after] = [row.text.padEnd(column).slice(0, column), row.text.slice(column + text.length)];
      // An emoji is two units long and two columns wide, and what is left of a half-covered one is a blank.
      row.text = before.replace(/[\ud800-\udbff]$/, " ") + text + after.replace(/^[\udc00-\udfff]/, " ");
    }
    row.order = this.order;
    this.column += text.length;
  }

  obey(command, number, second) {
    const { rows, row, column } = this;
    const [line, top] = [rows[row], Math.max(0, rows.length - HEIGHT)];
    const count = clamp(number || 1, 1, WIDTH);
    switch (command) {
      case "\n":
      case "\v":
      case "\f":
        return this.go(row + 1, 0);
      case "\r":
        return this.go(row, 0);
      case "\t":
        return this.go(row, column + 8 - (column % 8));
      case "A":
        return this.go(row - count, column);
      case "B":
        return this.go(row + Math.min(count, HEIGHT), column);
      case "C":
        return this.go(row, column < WIDTH ? column + count : column);
      case "\b":
      case "D":
        return this.go(row, column - count);
      case "E":
        return this.go(row + Math.min(count, HEIGHT), 0);
      case "F":
        return this.go(row - count, 0);
      case "G":
        return this.go(row, count - 1);
      case "H":
      case "f":
        return this.go(top + Math.min(count, HEIGHT) - 1, clamp(second || 1, 1, WIDTH) - 1);
      case "s":
        return void (this.saved = [line, column]);
      case "u":
        return void (rows.includes(this.saved?.[0]) && this.go(rows.indexOf(this.saved[0]), this.saved[1]));
      case "J":
        for (const each of [rows.slice(row + 1), rows.slice(top, row), rows.slice(top)][number] ?? [])
          each.text = "";
      // falls through
      case "K":
        if (number === 1) line.text = line.text.slice(column + 1).padStart(line.text.length);
        else if (number < 3) line.text = line.text.slice(0, number ? 0 : column);
    }
  }

  /** A log that is opened near its end may move above its first row, to one that was not read. */
  go(row, column) {
    const blank = () => ({ text: "", order: this.order });
    for (; row < 0 && this.rows.length < HEIGHT; row++) this.rows.unshift(blank());
    while (this.rows.length <= row) this.rows.push(blank());
    [this.row, this.column] = [Math.max(0, row), Math.max(0, column)];
  }
}
