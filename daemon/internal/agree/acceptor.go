package agree

// acceptor is a node's vote. promised is never below accepted, so it is 0 only before the first vote.
type acceptor struct {
	promised ballot
	accepted ballot
	proposal Decision // the one accepted
}

// vote answers a kindPrepare or a kindAccept.
func (a *acceptor) vote(request Message) Message {
	if request.Ballot < a.promised {
		return Message{Kind: kindRefuse, Ballot: a.promised}
	}
	a.promised = request.Ballot
	if request.Kind == kindPrepare {
		return Message{Kind: kindPromise, Ballot: request.Ballot, Accepted: a.accepted, Decision: a.proposal}
	}
	a.accepted, a.proposal = request.Ballot, request.Decision
	return Message{Kind: kindAccepted, Ballot: request.Ballot}
}
