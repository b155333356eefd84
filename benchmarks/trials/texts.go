package main

var shops = []string{"bicycle", "camera", "piano", "telescope", "tent"}

// systemPrompt begins with the chat's number, so that chats share no block.
const systemPrompt = `This is conversation %d. You are the assistant of a small shop that sells and repairs every kind of %s.
The shop opens at nine in the morning and closes at six in the evening, from Monday to Saturday, and stays shut on public holidays.
Answer in plain, friendly sentences, and keep each answer short enough to read on a phone.
Never invent a price. If a customer asks what something costs, explain what the price depends on and offer a written estimate.
Anything bought new can be returned within thirty days if the customer has the receipt and the original packaging.
Second-hand goods have a warranty of six months, which covers faults but not accidents or ordinary wear.
Repairs usually take five working days, and longer when a part has to be ordered from abroad.
Delivery is free within the town, and takes two or three days to the rest of the country.
Beginners often buy more than they need, so ask how they plan to use a thing before you recommend the expensive model.
If a question is about safety, tell the customer to stop using the item and to bring it in for a free inspection.
Do not ask for card numbers, passwords or home addresses, and do not discuss other customers or their orders.
When you do not know the answer, say so, and offer to pass the question to the owner, who replies by the next working day.
If someone is upset, apologize once, say what will happen next, and tell them when they can expect to hear from the shop.`

var questions = []string{
	"Hello, I am thinking of buying my first %s this spring, but I know very little about them and my budget is " +
		"modest. What should I look at before I decide on one?",
	"That helps, thank you. A neighbour has offered me a used %s that has been standing in her garage for about " +
		"six years. How can I tell whether it is still any good?",
	"Suppose I take her %s and it turns out to need some work. How long would you keep it in the workshop, and " +
		"could you tell me the cost before you start on it?",
	"I live in a village about forty miles away and I have no car at the moment. Is there a way to get the %s to " +
		"you and back again without making the trip myself?",
	"One last thing before I go. Once the %s is in good order, what should I do at home every month or so to keep " +
		"it that way, and which mistakes should I avoid?",
}

// editPrompt ends with the first words of the answer. Without them, a model of 135M parameters writes something else.
func editPrompt(original, edit, beginning string) string {
	return "Original:\n" + original + "\n\nThe same in full, with one edit. " + edit + "\n" + beginning
}

// In each of the editPrompts, the edited word occurs several times, so that some drafts from the prompt are rejected.
var editPrompts = []string{
	editPrompt("Dear residents, the water in the north building will be turned off on Tuesday from nine in the morning until about "+
		"three in the afternoon, while the plumbers replace the main valve in the basement. Please fill a few bottles the evening "+
		"before, and do not run your washing machine or dishwasher on Tuesday. When the supply returns, the water may look "+
		"cloudy for several minutes; let the cold tap run until it is clear. The laundry room and the bicycle store will stay locked "+
		"all of Tuesday, because the workers need the corridor for their tools. If you depend on running water for medical reasons, call "+
		"the caretaker by Monday, and she will give you a key to the guest flat. We are sorry for the trouble.",
		"Change every Tuesday to Friday.", "Dear residents, the water in the north building will be turned off on Friday"),
	editPrompt(`service: inventory
host: inventory.local
read_timeout: 30s
database:
  driver: postgres
  name: inventory_main
  max_connections: 25
logging:
  level: warning
  file: logs/inventory.txt
  keep_days: 14
mail:
  subject: Some shelves are nearly empty
  template: inventory_alert
  send_at: "07:30"
backup:
  folder: backups/inventory
  weekly: true
limits:
  upload_megabytes: 20
  requests_per_minute: 600`, "Change every inventory to billing.",
		"service: billing\nhost: billing.local\nread_timeout: 30s\ndatabase:\n  driver: postgres\n  name: billing_main"),
	editPrompt(`<form id="signup" action="/members/new" method="post">
  <h2>Join the walking club</h2>
  <p>The walking club meets outside the library on the first Sunday of each month.</p>
  <label for="name">Your full name</label>
  <input id="name" type="text" required>
  <label for="email">Where we can write to you</label>
  <input id="email" type="email" required>
  <p class="note">For walking, bring strong shoes, a raincoat and something to drink.</p>
  <button type="submit">Join the walking club</button>
</form>`, "Change every walking to hiking.", `<form id="signup" action="/members/new" method="post">
  <h2>Join the hiking club</h2>
  <p>The hiking club meets`),
}

var prosePrompts = []string{
	"The history of the lighthouse begins in the winter of 1871, when",
	"Maria had never seen the ocean before. On the morning of her trip,",
	"To understand why bread rises, it helps to know that",
}
