"""Makes up forms as HTML, each with its true values. A field that a form lacks has None."""

import datetime
import random

from benchmarks.forms.wording import COUNTRIES, WORDS

_STEMS = [
    "Norda",
    "Velto",
    "Brisk",
    "Kestrel",
    "Lumen",
    "Orbis",
    "Tamar",
    "Quill",
    "Ferro",
    "Solvia",
    "Marlin",
    "Zenta",
    "Pinnac",
    "Halden",
]
_TRADES = ["Systems", "Media", "Logistics", "Studio", "Trading", "Telecom", "Design", "Labs", "Energy"]
_BANKS = ["Hanse Bank AG", "Banco Meridian", "Union Credit Bank"]
_BRANDS = ["Akura", "Nivo Pro", "Helix"]
_FIRST = ["Ana", "Jonas", "Priya", "Marek", "Chloe", "Tomas", "Ingrid", "Luca", "Maya", "Pieter"]
_LAST = ["Varga", "Lindqvist", "Okafor", "Moreau", "Kowal", "Brandt", "Silva", "Rossi", "Dekker", "Hale"]


def _field(kind, description=None):
    node = {"type": "string", "format": "date"} if kind == "date" else {"type": kind}
    return node | ({"description": description} if description else {})


_LINE = {"description": _field("string"), "quantity": _field("number"), "unit_price": _field("number")}
# Some ask questions, some describe, some only name their fields, and one is in German.
SCHEMAS = {
    "invoice": {
        "vendor": _field("string", "What is the name of the company that issued this invoice?"),
        "number": _field("string", "What is the invoice number?"),
        "date": _field("date", "What is the invoice date?"),
        "total": _field("number", "What is the total amount?"),
    },
    "bill": {
        "supplier_name": _field("string"),
        "customer_name": _field("string"),
        "invoice_number": _field("string"),
        "order_number": _field("string"),
        "iban": _field("string"),
        "invoice_date": _field("date"),
        "due_date": _field("date"),
        "subtotal": _field("number"),
        "tax_amount": _field("number"),
        "total_amount": _field("number"),
        "items": {"type": "array", "items": {"properties": _LINE | {"amount": _field("number")}}},
    },
    "receipt": {
        "store": _field("string", "What is the name of the store?"),
        "date": _field("date", "What is the date?"),
        "total": _field("number", "What is the total?"),
    },
    "booking": {
        "guest": _field("string", "The guest's name"),
        "reference": _field("string", "The booking number"),
        "arrival": _field("date", "The day of arrival"),
        "departure": _field("date", "The day of departure"),
        "deposit": _field("number", "The deposit"),
    },
    "payslip": {
        "employee": _field("string", "Who is the employee?"),
        "employee_id": _field("string", "What is the employee number?"),
        "pay_date": _field("date", "When was the salary paid?"),
        "gross": _field("number", "What is the gross pay?"),
        "net": _field("number", "What is the net pay?"),
    },
    "inspection": {
        "plate": _field("string", "What is the vehicle's registration number?"),
        "owner": _field("string", "Who owns the vehicle?"),
        "mileage": _field("integer", "What is the mileage?"),
        "valid_until": _field("date", "Until when is it valid?"),
    },
    "rechnung": {
        "rechnungsnummer": _field("string", "Wie lautet die Rechnungsnummer?"),
        "rechnungsdatum": _field("date", "Das Datum der Rechnung"),
        "gesamtbetrag": _field("number", "Wie hoch ist der Gesamtbetrag?"),
    },
}


class Form:
    def __init__(self, rng: random.Random, country: str):
        self.rng, self.code, self.country = rng, country, COUNTRIES[country]
        self.date_format = rng.choice(self.country.dates.split("|"))
        self.colon, self.shows_currency = rng.choice([":", ":", ""]), rng.random() < 0.7
        self.day = datetime.date(2019, 1, 1) + datetime.timedelta(rng.randrange(2400))
        self.issuer = self.company()

    def make(self, kind):
        """The page, and the values of the kind's schema."""
        body, truth = getattr(self, "invoice" if kind in ("bill", "rechnung") else kind)()
        font = self.rng.choice(["DejaVu Sans", "DejaVu Serif", "DejaVu Sans Condensed"])
        style = f"""body {{font: {self.rng.choice([11, 12, 13])}px "{font}"; margin: 40px}}
            td, th {{padding: 3px 9px; text-align: left; vertical-align: top}}
            .n {{text-align: right; white-space: nowrap}}
            table {{border-collapse: collapse; margin: 12px 0}}
            .row {{display: flex; justify-content: space-between; gap: 30px}}
            .ruled td, .ruled th {{border: 1px solid #888}} .lined th {{border-bottom: 1px solid}}"""
        return f"<meta charset=utf-8><style>{style}</style>{body}", {
            name: truth[name] for name in SCHEMAS[kind]
        }

    def word(self, key):
        return self.rng.choice(WORDS[key][self.country.language])

    def company(self):
        suffix = self.rng.choice(["", *self.country.companies.split("/")])
        return f"{self.rng.choice(_STEMS)} {self.rng.choice(_TRADES)}", suffix

    def person(self):
        return f"{self.rng.choice(_FIRST)} {self.rng.choice(_LAST)}"

    def identifier(self):
        shape = self.rng.choice(
            [
                "########",
                "######",
                "####",
                "AAAAAAA#-##-#######",
                "AA-#####",
                "AA#######",
                "20##/####",
                "A##-##-####",
            ]
        )
        letters = {"#": "123456789", "A": "BCDFKMRSTV"}
        return "".join(self.rng.choice(letters.get(mark, mark)) for mark in shape)

    def date(self, days=0):
        day = self.day + datetime.timedelta(days)
        month = WORDS["months"][self.country.language][0].split()[day.month - 1]
        return self.date_format.format(d=day.day, m=day.month, y=day.year, yy=day.year % 100, month=month)

    def iso(self, days=0):
        return (self.day + datetime.timedelta(days)).isoformat()

    def digits(self, number, places=2):
        return f"{number:,.{places}f}".translate(str.maketrans(",.", self.country.marks))

    def money(self, cents):
        return (self.country.money if self.shows_currency else "{}").format(self.digits(cents / 100))

    def address(self, name, between="<br>"):
        return between.join([name, self.country.street.format(n=self.rng.randint(1, 240)), self.country.town])

    def maybe(self, value, chance=0.6):
        return value if self.rng.random() < chance else None

    def pairs(self, pairs, styles=("inline", "beside", "above")):
        """Labels and their values, of which those that are None are left out."""
        shown = [(self.word(key) + self.colon, value) for key, value in pairs if value]
        style = self.rng.choice(styles)
        if style == "inline":
            return "<p>" + "<br>".join(f"{label} {value}" for label, value in shown) + "</p>"
        if style == "beside":
            return (
                "<table>"
                + "".join(f"<tr><td>{label}<td class=n>{value}" for label, value in shown)
                + "</table>"
            )
        groups = (shown[start : start + 4] for start in range(0, len(shown), 4))
        rows = (
            "".join(
                f"<tr>{''.join(f'<{tag}>{pair[at]}' for pair in group)}"
                for at, tag in enumerate(["th", "td"])
            )
            for group in groups
        )
        return f"<table style='white-space: nowrap'>{''.join(rows)}</table>"

    def letterhead(self):
        """The head and the foot. Either may be all that names the sender."""
        rng, name = self.rng, " ".join(self.issuer).strip()
        site = rng.choice([self.issuer[0].replace(" ", "-"), self.issuer[0].split()[0]]).lower() + ".example"
        contact = f"{self.word('phone')} 0{rng.randint(200, 999)} {rng.randint(100000, 999999)}"
        heads = [self.address(each) for each in (f"<h2>{name}</h2>", f"<b>{name}</b>", name)]
        heads += [f"<b>{self.word('vendor')}{self.colon}</b><br>{self.address(name)}"]
        heads += [
            f"{self.word('vendor')}: {self.address(name, ', ')}",
            f"<small>{self.address(name, ' - ')}</small>",
        ]
        head = rng.choice([*heads, "", f"<h1>{self.issuer[0].split()[0].upper()}</h1>"])
        legal = [(self.word("taxid"), f"{self.code}{rng.randrange(10**8, 10**9)}")]
        legal += [
            (self.word("register"), rng.randrange(10**4, 10**8)),
            (self.word("director"), self.person()),
        ]
        legal += [(self.word("capital"), self.money(rng.choice([25, 100, 750]) * 10**5))]
        legal = [f"{label}{self.colon} {value}" for label, value in legal if rng.random() < 0.6]
        columns = [self.address(name), "<br>".join(legal), f"{rng.choice(_BANKS)}<br>{contact}<br>www.{site}"]
        feet = [
            "".join(f"<div>{column}</div>" for column in columns),
            " - ".join([name, *legal, f"info@{site}"]),
        ]
        feet += [f"{self.address(name, ' · ')} · www.{site}"]
        foot = rng.choice(
            feet + [f"{contact} · info@{site}", " · ".join([contact, *legal])] * (head in heads)
        )
        regards = f"<p>{self.word('choose').format(self.issuer[0])}</p>" * (rng.random() < 0.3)
        return (
            f"<div>{head}</div>",
            f"{regards}<div class=row style='margin-top: 60px; font-size: 9px'>{foot}</div>",
        )

    def lines(self):
        goods = self.rng.sample(WORDS["goods"][self.country.language], self.rng.randint(1, 5))
        dearest = self.rng.choice([3000, 20000, 150000])
        goods = [f"{self.rng.choice(_BRANDS)} {name}" if self.rng.random() < 0.3 else name for name in goods]
        return [(name, self.rng.choice([1, 1, 2, 3, 12]), self.rng.randint(90, dearest)) for name in goods]

    def invoice(self):
        rng, lines, rate = self.rng, self.lines(), self.rng.choice([7, 19, 20, 21])
        number, order, due = (
            self.identifier(),
            self.maybe(self.identifier()),
            self.maybe(rng.choice([14, 30])),
        )
        firm, suffix = self.company()
        customer = rng.choice([self.person(), firm := firm.replace(self.issuer[0].split()[0], "Arden")])
        addressee = (
            f"{firm} {suffix}{f'<br>{self.person()}' * (rng.random() < 0.4)}"
            if customer == firm
            else customer
        )
        iban = self.maybe(
            f"{self.code}{rng.randint(10, 99)} " + " ".join(str(rng.randint(1000, 9999)) for _ in range(4))
        )
        subtotal, shipping = (
            sum(count * price for _, count, price in lines),
            self.maybe(rng.randint(300, 1500), 0.3),
        )
        tax, discount = round(subtotal * rate / 100), self.maybe(-(subtotal // 10), 0.2)
        total = subtotal + tax + (shipping or 0) + (discount or 0)
        facts = [("number", number), ("date", self.date()), ("due", due and self.date(due)), ("order", order)]
        facts += [("ordered", self.maybe(self.date(-3), 0.4)), ("account", self.maybe(self.identifier()))]
        facts += [("period", self.maybe(f"{self.date(-31)} - {self.date(-1)}", 0.25))]
        title = f"<h1>{self.word('invoice')}</h1>"
        if (style := rng.random()) < 0.35:  # the title holds the number, and perhaps the date
            dated = f" {self.word('of')} {self.date()}" * (style < 0.2)
            title = f"<h3>{self.word(rng.choice(['number', 'invoice']))} {number}{dated}</h3>"
            del facts[: 1 + bool(dated)]
        elif style < 0.45:  # the date stands alone, as in a letter
            town = self.country.town.split()[-1 if self.country.town[0].isdigit() else 0].strip(",")
            title = f"<p class=n>{town}, {facts.pop(1)[1]}</p>{title}"
        facts += [("total", self.maybe(self.money(total), 0.15))]
        if rng.random() < 0.5:
            rng.shuffle(facts)
        head, foot = self.letterhead()
        label = rng.choice(["", *[f"<b>{self.word('customer')}{self.colon}</b><br>"] * 2])
        parties = [
            head,
            f"<div style='margin-top: {rng.choice([0, 70])}px'>{label}{self.address(addressee)}</div>",
        ]
        columns = ["code"] * (rng.random() < 0.4) + rng.choice([["item", "quantity"], ["quantity", "item"]])
        columns += ["price", *["tax"] * (rng.random() < 0.4), "amount"]
        table = "<tr>" + "".join(
            f"<th class={'t' if key in ('item', 'code') else 'n'}>{self.word(key)}" for key in columns
        )
        for name, count, price in lines:
            cells = {"code": self.identifier(), "item": name, "quantity": count, "tax": f"{rate}%"}
            cells |= {"price": self.money(price), "amount": self.money(count * price)}
            table += "<tr>" + "".join(
                f"<td class={'t' if key in ('item', 'code') else 'n'}>{cells[key]}" for key in columns
            )
        sums = [
            (self.word("subtotal"), subtotal),
            (self.word("shipping"), shipping),
            (f"{self.word('tax')} {rate}%", tax),
        ]
        sums += [(self.word("discount"), discount)]
        weight = rng.choice(["bold", "normal"])
        below = "".join(
            f"<tr><td>{name}{self.colon}<td class=n>{self.money(cents)}" for name, cents in sums if cents
        )
        below += f"<tr style='font-weight: {weight}'>"
        below += f"<td>{self.word('total')}{self.colon}<td class=n>{self.money(total)}"
        if (style := rng.random()) < 0.2:
            below += f"<tr><td>{self.word('settled')}<td class=n>{self.money(total)}"
            below += f"<tr><td>{self.word('open')}<td class=n>{self.money(0)}"
        elif style < 0.35:  # the sums stand in a row
            sums = [each for each in (*sums, (self.word("total"), total)) if each[1]]
            below = "<tr>" + "".join(f"<th class=n>{name}" for name, _ in sums)
            below += "<tr>" + "".join(f"<td class=n>{self.money(cents)}" for _, cents in sums)
        elif style < 0.5:  # they follow on a second page
            turn = f"<p style='break-before: page'>{self.word('page')} 2/2</p>"
            below = f"</table>{turn}<table style='margin-left: auto'>{below}"
        body = f"""<div class=row>{"".join(parties[:: rng.choice([1, 1, -1])])}</div>{title}
            {self.pairs(facts)}
            <table width=100% class={rng.choice(["ruled", "lined", "bare"])}>{table}</table>
            <table style='margin-left: auto'>{below}</table><p>{self.word("thanks")}</p>
            {f"<p>IBAN{self.colon} {iban}</p>" if iban else ""}{foot}"""
        items = [
            {"description": name, "quantity": count, "unit_price": price / 100, "amount": count * price / 100}
            for name, count, price in lines
        ]
        truth = {"customer_name": [customer], "order_number": order, "iban": iban, "items": items}
        truth |= {"due_date": due and self.iso(due), "subtotal": subtotal / 100, "tax_amount": tax / 100}
        truth |= {name: [self.issuer[0].split()[0]] for name in ("vendor", "supplier_name")}
        truth |= dict.fromkeys(["number", "invoice_number", "rechnungsnummer"], number)
        truth |= dict.fromkeys(["date", "invoice_date", "rechnungsdatum"], self.iso())
        return body, truth | dict.fromkeys(["total", "total_amount", "gesamtbetrag"], total / 100)

    def receipt(self):
        lines = [(name, price % 5000 + 90) for name, _, price in self.lines()]
        total = sum(price for _, price in lines)
        cash = -(-total // 2000) * 2000
        lines += [(self.word("sum"), total), (self.word("tax"), total // 6)]
        lines += [(self.word("cash"), cash), (self.word("change"), cash - total)] * (self.rng.random() < 0.6)
        date = self.maybe(self.date(), 0.85)
        rows = "".join(f"<tr><td>{name}<td class=n>{self.money(cents)}" for name, cents in lines)
        body = f"""<div style='width: 300px; text-align: center; font-family: "DejaVu Sans Mono"'>
            {self.address(f"<big><b>{self.issuer[0]}</b></big>")}<table width=100%>{rows}</table>
            {date or ""} {self.rng.randint(10, 19)}:{self.rng.randint(10, 59)} #{self.rng.randint(1000, 9999)}
            <p>{self.word("regards")}</div>"""
        return body, {"store": [self.issuer[0].split()[0]], "date": date and self.iso(), "total": total / 100}

    def booking(self):
        guest, reference, nights = self.person(), self.identifier(), self.rng.randint(1, 9)
        deposit, total = self.maybe(self.rng.randint(20, 90) * 100), nights * self.rng.randint(9000, 20000)
        facts = [("guest", guest), ("reference", reference), ("arrival", self.date())]
        facts += [("departure", self.date(nights)), ("room", self.rng.randint(100, 420))]
        sums = [("sum", self.money(total)), ("deposit", deposit and self.money(deposit))]
        truth = {
            "guest": [guest],
            "reference": reference,
            "arrival": self.iso(),
            "departure": self.iso(nights),
        }
        return self._letter("booking", facts, sums, self.date(-20)), truth | {
            "deposit": deposit and deposit / 100
        }

    def payslip(self):
        name, staff, gross = self.person(), self.maybe(self.identifier()), self.rng.randint(150000, 700000)
        net = round(gross * self.rng.uniform(0.6, 0.8))
        facts = [("employee", name), ("staff", staff), ("hired", self.date(-900)), ("paid", self.date())]
        sums = [("gross", self.money(gross)), ("withheld", self.money(gross - net)), ("net", self.money(net))]
        truth = {"employee": [name], "employee_id": staff, "pay_date": self.iso()}
        return self._letter("payslip", facts, sums), truth | {"gross": gross / 100, "net": net / 100}

    def inspection(self):
        owner, plate, mileage = (
            self.person(),
            self.identifier(),
            self.maybe(self.rng.randint(9000, 250000), 0.7),
        )
        facts = [("plate", plate), ("owner", owner), ("mileage", mileage and f"{self.digits(mileage, 0)} km")]
        facts += [("tested", self.date()), ("expiry", self.date(730)), ("inspector", self.person())]
        self.rng.shuffle(facts)
        truth = {"plate": plate, "owner": [owner], "mileage": mileage, "valid_until": self.iso(730)}
        return self._letter("inspection", facts, [("sum", self.money(self.rng.randint(3000, 9000)))]), truth

    def _letter(self, title, facts, sums, date=""):
        head, foot = self.letterhead()
        return f"""<div class=row>{head}<div>{date}</div></div><h2>{self.word(title)}</h2>{self.pairs(facts)}
            {self.pairs(sums, ["beside", "inline"])}<p>{self.word("regards")}</p>{foot}"""
