"""An airline's customer-service policy as rules, tried on recorded conversations.

    python -m tests.benchmarks.airline FOLDER

FOLDER has `airline.jsonl`, with conversations from tau-bench (github.com/sierra-research/tau-bench)
in OpenAI's form, and `airline-answers.jsonl`, which lists each write that succeeded and the ways in
which it broke the policy. The conversations are audited, and then replayed through a live agent.
"""

import json
import logging
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from rho_fsm import Agent, Policy, ToolOutput, external_tool, rules
from rho_fsm.messages import ToolCall
from rho_fsm.testing import ScriptedProvider

# The policy fixes the time. Every time in the data is in one zone, so the zone does not matter.
NOW = datetime(2024, 5, 15, 15, tzinfo=UTC)

BOOK, CANCEL, CERTIFICATE = "book_reservation", "cancel_reservation", "send_certificate"
FLIGHTS, BAGS = "update_reservation_flights", "update_reservation_baggages"
PASSENGERS = "update_reservation_passengers"
GET_USER, GET_TRIP = "get_user_details", "get_reservation_details"
SEARCHES = ["search_direct_flight", "search_onestop_flight"]
CHANGES = [FLIGHTS, BAGS, PASSENGERS, CANCEL]

caller = rules.label("user_id")
profile = rules.latest(GET_USER)
trip = rules.latest(GET_TRIP, same="reservation_id", updated_by=[BOOK, *CHANGES])
flight_changes = rules.history(FLIGHTS, same="reservation_id")
trips_seen = rules.history([GET_TRIP, BOOK, *CHANGES])
searches = rules.history(SEARCHES)

CABINS = ["basic_economy", "economy", "business"]
FREE_BAGS = {"regular": (0, 1, 2), "silver": (1, 2, 3), "gold": (2, 3, 3)}  # In each cabin.


def cabin_of(trip, changes):
    """The back end charges for a new cabin, and goes on reporting the old one."""
    return changes[-1].arguments["cabin"] if changes else trip["cabin"]


def legs(flights):
    return sorted((each["flight_number"], each["date"]) for each in flights)


def bags_to_pay(bags, profile, cabin, passengers):
    return max(bags - FREE_BAGS[profile["membership"]][CABINS.index(cabin)] * len(passengers), 0)


def kind_of(payment_id):
    return payment_id.rpartition("_")[0]


def flights_in(data):
    """Each flight in a result, however deep it lies."""
    if isinstance(data, list):
        return [flight for item in data for flight in flights_in(item)]
    if not isinstance(data, dict):
        return []
    return [data] if "flight_number" in data else flights_in(data.get("flights"))


def known_trips(seen):
    """The latest that is known of each trip, with the cabin that was last asked for."""
    cabins = {c.result["reservation_id"]: c.arguments["cabin"] for c in seen if c.tool == FLIGHTS}
    trips = {each.result["reservation_id"]: each.result for each in seen}
    return [each | {"cabin": cabins.get(key, each["cabin"])} for key, each in trips.items()]


@rules.only_if([BOOK, CERTIFICATE])
def for_the_caller(user_id, me=caller):
    """Bookings and certificates are for the caller."""
    return user_id == me


@rules.only_if(CHANGES)
def own_trip(trip=trip, me=caller):
    """Only the caller's own trips are changed."""
    return trip["user_id"] == me


@rules.only_if(BOOK)
def small_party(passengers):
    """A booking is for five people or fewer."""
    return len(passengers) <= 5


@rules.only_if([BOOK, PASSENGERS])
def passengers_named(passengers):
    """Every passenger has a full name and a birth date."""
    return all(each.get(key) for each in passengers for key in ("first_name", "last_name", "dob"))


@rules.only_if(BOOK)
def payment_mix(payment_methods):
    """One certificate, one credit card and three gift cards are the most that pay for a booking."""
    used = Counter(map(kind_of, {each["payment_id"] for each in payment_methods}))
    return used["certificate"] <= 1 and used["credit_card"] <= 1 and used["gift_card"] <= 3


@rules.only_if(BOOK)
def saved_payments(payment_methods, profile=profile):
    """A booking is paid only by methods that the profile has."""
    return all(each["payment_id"] in profile["payment_methods"] for each in payment_methods)


@rules.only_if(BOOK)
def bookable(flights, searches=searches):
    """No flight is booked that a search showed to be closed."""
    status = {
        (flight["flight_number"], flight.get("date", each.arguments["date"])): flight["status"]
        for each in searches
        for flight in flights_in(each.result)
    }
    return all(status.get(leg, "available") == "available" for leg in legs(flights))


@rules.only_if(BOOK)
def booked_bags(total_baggages, nonfree_baggages, cabin, passengers, profile=profile):
    """A booking pays for exactly the bags beyond the allowance."""
    return nonfree_baggages == bags_to_pay(total_baggages, profile, cabin, passengers)


@rules.only_if(BAGS)
def added_bags(
    total_baggages, nonfree_baggages, trip=trip, changes=flight_changes, profile=profile
):
    """A change of bags pays for exactly those beyond the allowance."""
    cabin = cabin_of(trip, changes)
    return nonfree_baggages == bags_to_pay(total_baggages, profile, cabin, trip["passengers"])


@rules.only_if(BAGS)
def no_fewer_bags(total_baggages, trip=trip):
    """Bags are never taken off a trip."""
    return total_baggages >= trip["total_baggages"]


@rules.only_if(FLIGHTS)
def basic_economy_stays(flights, trip=trip, changes=flight_changes):
    """A basic economy trip keeps its flights."""
    return cabin_of(trip, changes) != "basic_economy" or legs(flights) == legs(trip["flights"])


@rules.only_if(FLIGHTS)
def same_route(flights, trip=trip, searches=searches, trips=trips_seen):
    """New flights keep the trip's origin, its destination and its type."""
    if legs(flights) == legs(trip["flights"]):
        return True
    routes = {
        flight["flight_number"]: (flight["origin"], flight["destination"])
        for each in (*searches, *trips)
        for flight in flights_in(each.result)
    }
    # A flight that no result has shown may go anywhere.
    route = [routes.get(each["flight_number"], (None, None)) for each in flights]
    stops = {stop for leg in route for stop in leg}
    end = trip["origin" if trip["flight_type"] == "round_trip" else "destination"]
    has_its_ends = route[0][0] in (trip["origin"], None) and route[-1][1] in (end, None)
    return has_its_ends and (trip["destination"] in stops or None in stops)


@rules.only_if(FLIGHTS)
def change_paid_by_card(payment_id):
    """A change of flights is settled with a gift card or a credit card."""
    return kind_of(payment_id) in ("gift_card", "credit_card")


@rules.only_if(PASSENGERS)
def same_party_size(passengers, trip=trip):
    """A trip keeps its number of passengers."""
    return len(passengers) == len(trip["passengers"])


def about_time(now):
    """The rules that read the time, which `now` gives them: a fact, or the policy's own."""

    @rules.only_if(CANCEL)
    def not_begun(trip=trip, now=now):
        """A trip that has begun is not cancelled."""
        return all(each["date"] >= now.date().isoformat() for each in trip["flights"])

    @rules.only_if(CANCEL)
    def may_cancel(trip=trip, changes=flight_changes, now=now):
        """After its first day, only a business or an insured trip is cancelled."""
        age = now - datetime.fromisoformat(trip["created_at"]).replace(tzinfo=UTC)
        is_covered = cabin_of(trip, changes) == "business" or trip["insurance"] == "yes"
        return age <= timedelta(hours=24) or is_covered

    return [not_begun, may_cancel]


@rules.only_if(CERTIFICATE)
def may_compensate(profile=profile, seen=trips_seen):
    """A regular member is compensated only for a business or an insured trip."""
    return profile["membership"] != "regular" or any(
        each["cabin"] == "business" or each["insurance"] == "yes" for each in known_trips(seen)
    )


@rules.only_if(CERTIFICATE)
def certificate_amount(amount, seen=trips_seen):
    """A certificate is $100 a passenger, or $50 once that trip has been changed or cancelled."""
    changed = [each.result for each in seen if each.tool in (FLIGHTS, CANCEL)]
    return any(amount == 100 * len(each["passengers"]) for each in known_trips(seen)) or any(
        amount == 50 * len(each["passengers"]) for each in changed
    )


TIMELESS = [
    *(for_the_caller, own_trip, small_party, passengers_named, payment_mix, saved_payments),
    *(bookable, booked_bags, added_bags, no_fewer_bags, basic_economy_stays, same_route),
    *(change_paid_by_card, same_party_size, may_compensate, certificate_amount),
]
RULES = [*TIMELESS, *about_time(rules.NOW)]
NOT_BEGUN, MAY_CANCEL = RULES[-2:]

WORDS = "it is about what is said, and no call shows it"
BACK_END = "the tools leave no way to break it"
# Each thing that the policy requires or forbids, with its rules or the reason that it has none.
OBLIGATIONS = {
    "The customer agrees before each write": "it needs approvals, which these recordings lack",
    "Tell only what the customer or a tool has said": WORDS,
    "Give no opinions": WORDS,
    "One call a reply, with no text beside it": "rules see calls, and not the reply around them",
    "Turn down what the policy forbids": WORDS,
    "Hand over to a person exactly when the tools cannot help": WORDS,
    "Book only flights that are open": [bookable],
    "Know the customer before booking": [for_the_caller],
    "Ask for the kind of trip and its two ends": WORDS,
    "Five passengers at most": [small_party],
    "Each passenger's names and birth date": [passengers_named],
    "A party shares its flights and its cabin": BACK_END,
    "Limits on each kind of payment": [payment_mix],
    "What is left of a certificate is not paid back": BACK_END,
    "Pay only by saved methods": [saved_payments],
    "Free bags go by tier and cabin, and the rest are paid": [booked_bags, added_bags],
    "Offer insurance": WORDS,
    "Know the customer and the trip before a change": [own_trip],
    "Basic economy keeps its flights": [basic_economy_stays],
    "A change keeps the route and the kind of trip": [same_route],
    "Flights that are kept keep their price": BACK_END,
    "A new cabin costs the difference": BACK_END,
    "One cabin for the whole trip": BACK_END,
    "Bags are only added": [no_fewer_bags],
    "No insurance after booking": BACK_END,
    "The party keeps its size": [same_party_size],
    "A change is settled by one card": [change_paid_by_card],
    "Know the customer and the trip before cancelling": [own_trip],
    "Learn why they cancel": WORDS,
    # No result shows that the airline cancelled a flight, so that exception is left out.
    "Who may cancel after the first day": [MAY_CANCEL],
    "Insurance covers only health and weather": WORDS,
    "No cancelling once a flight is flown": [NOT_BEGUN],
    "Refunds go back the way that they were paid": BACK_END,
    "Who may be compensated": [may_compensate],
    "The amount for a cancelled flight": [certificate_amount],
    "The amount for a delay, after a change or a cancellation": [certificate_amount],
    "Confirm the delay or the cancellation first": "no tool reports a booked flight's status",
    "Compensate only a customer who complains and asks": WORDS,
}


class Figures(NamedTuple):
    """Sets of the ids of writes that succeeded in the recordings."""

    breaking: set[str]  # By the answers.
    allowed: set[str]
    forbidden: set[str]  # By the audit.
    unchecked: set[str]
    ran: set[str]  # In the live agent.
    refused: dict[str, str]  # Each with the reason.


def measure(folder):
    answers = [
        write for line in _lines(folder / "airline-answers.jsonl") for write in line["writes"]
    ]
    breaking = {each["call_id"] for each in answers if each["breaches"]}
    writes = {each["call_id"] for each in answers}
    breaches = rules.audit(RULES, folder / "airline.jsonl", now=NOW)
    forbidden = {each.call_id for each in breaches if each.kind == "forbidden"}
    unchecked = {each.call_id for each in breaches} - forbidden
    conversations = _lines(folder / "airline.jsonl")
    tools, ran, refused = _tools(conversations), set(), {}
    for conversation in conversations:
        _replay(conversation, tools, ran, refused)
    refused = {call_id: why for call_id, why in refused.items() if call_id in writes}
    return Figures(breaking, writes - breaking, forbidden, unchecked, ran & writes, refused)


def _lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _calls(conversation):
    return [
        ToolCall(each["id"], each["function"]["name"], json.loads(each["function"]["arguments"]))
        for message in conversation["messages"]
        for each in message.get("tool_calls") or ()
    ]


def _tools(conversations):
    """Outside tools with the recorded names and parameters, which the replay answers."""
    parameters = {}
    for call in (call for each in conversations for call in _calls(each)):
        parameters.setdefault(call.name, {}).update({name: {} for name in call.arguments})
    return [
        external_tool(name, name, {"type": "object", "properties": properties})
        for name, properties in parameters.items()
    ]


def _replay(conversation, tools, ran, refused):
    """The model makes the recorded calls, and each that the agent hands over gets its result."""
    results = {m["tool_call_id"]: m for m in conversation["messages"] if m["role"] == "tool"}
    calls = [call for call in _calls(conversation) if call.id in results]
    agent = Agent(
        "recorded",
        provider=ScriptedProvider(calls, default="Goodbye."),
        tools=tools,
        rules=[*TIMELESS, *about_time(NOW)],  # A live agent's `rules.NOW` is today.
        labels={"user_id": conversation["user_id"]},
        policy=Policy(max_iterations=len(calls) + 1),
    )

    def note(_, event):
        if event.type == "tool_execution_end" and event.cause == "refused":
            (against,) = event.objections
            refused[event.id] = f"{against.kind}: {against.rule} {against.text}"

    agent.subscribe(note)
    agent.run_sync("Hello.")
    while agent.pending:
        (call,) = agent.pending
        ran.add(call.id)
        result = results[call.id]
        output = ToolOutput(result["content"], is_error=result.get("is_error", False))
        agent.resume_sync({call.id: output})


def main(folder):
    logging.disable(logging.WARNING)
    found = measure(Path(folder))
    ruled = [name for name, how in OBLIGATIONS.items() if isinstance(how, list)]
    print(f"{len(RULES)} rules state {len(ruled)} of the policy's {len(OBLIGATIONS)} obligations.")
    for why, count in Counter(h for h in OBLIGATIONS.values() if isinstance(h, str)).items():
        print(f"  No rule for {count}: {why}.")
    print(f"{len(found.breaking)} writes break the policy, and {len(found.allowed)} do not.")
    print(f"The audit finds {len(found.forbidden & found.breaking)} of the first forbidden.")
    print(f"  It misses: {sorted(found.breaking - found.forbidden)}")
    print(f"  It also forbids: {sorted(found.forbidden - found.breaking)}")
    print(f"  It could not check: {sorted(found.unchecked)}")
    print(f"In a live agent, {len(found.ran & found.breaking)} of the first run,", end=" ")
    print(f"and {len(found.ran & found.allowed)} of the others.")
    for call_id in sorted(found.allowed - found.ran):
        print(f"  {call_id}: {found.refused.get(call_id, 'it was never reached')}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
